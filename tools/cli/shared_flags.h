// The flags that several commands take, and what their values mean.
#pragma once

#include "tools/cli/command.h"
#include "verify/cases/case.h"
#include "verify/execute/implementation.h"

namespace fla_verify::cli {

inline const Flag kOperators{"OP", Flag::list, "Operators; by default all that the implementation has."};
inline const Flag kCase{"--case", Flag::list, "A case line to use in place of the suite. May be repeated."};
inline const Flag kCases{"--cases", Flag::number, "How many cases for each operator.", 1};
inline const Flag kSeed{"--seed", Flag::number, "Picks the cases."};
inline const Flag kBudget{"--budget", Flag::text,
                          "How long to fuzz, such as 10m or 8h; 60s without --cases."};
inline const Flag kOut{"-o,--out", Flag::text};
inline const Flag kJobs{"-j,--jobs", Flag::number,
                        "Workers at once, spread over the GPUs; 0 for one a core. By default at most 8."};
inline const Flag kForwardOnly{"--forward-only", Flag::toggle, "Leave the gradients out."};
inline const Flag kNoShrink{"--no-shrink", Flag::toggle, "Report failures as they are found."};
inline const Flag kExtreme{"--extreme", Flag::toggle,
                           "Include gates down to -inf, and junk in elements that must not be read."};
inline const Flag kConvention{
    "--convention", Flag::text,
    "How the kernel spells its arguments: a preset, KEY=VALUE settings, or both; see `list conventions`."};
inline const Flag kModel{
    "--model", Flag::text,
    "Use a model's shapes and gate range; see `list models`. NAME/8 takes an eighth of its heads."};
inline const Flag kLimit{
    "--limit", Flag::list,
    "What the kernel takes, such as K=64,128 or 'T<=1' or without=cu_seqlens. Cases are built inside it."};

inline const Flag kImpl{"--impl", Flag::text,
                        "The kernel; see `list`. By default cuda if there is a GPU, else cpu."};
inline const Flag kPrecision{"--precision", Flag::text,
                             "The rounding that the kernel is allowed: fp64, fp32, tf32, fp16 or bf16."};
inline const Flag kTimeout{"--timeout", Flag::text,
                           "When one call counts as a hang, such as 30s. By default it follows the size."};
inline const Flag kNames{
    "--names", Flag::list,
    "THEIRS=OURS: what a Python function's parameter or result is, such as decay=g; or THEIRS=none."};
inline const Flag kDeclare{
    "--declare", Flag::list,
    "KEY=VALUE: a declaration for a Python function, such as omit=final_state or backward=false."};

// Every command takes this one.
inline const Flag kDefine{"--define", Flag::list,
                          "FILE.py:NAME: an operator made by fla_verify.define. It may also stand for OP."};

// Which kernel is judged, and how strictly.
inline const Flags kKernelFlags = {kImpl, kPrecision, kTimeout, kNames, kDeclare, kDefine};

// These throw InputError. A duration is "90s", "1.5m", "2h", "500ms", or a number of seconds.
std::chrono::duration<double> parse_duration(const std::string& flag, const std::string& text);
void require_choice(const std::string& flag, const std::string& given, const Words& choices);

std::vector<const Operator*> named_operators(const Arguments& arguments,
                                             std::vector<const Operator*> first = {});
std::vector<Case> given_cases(const Arguments& arguments);
std::optional<Precision> given_precision(const Arguments& arguments);
int given_jobs(const Arguments& arguments, int absent);
WorkerSettings worker_settings(const Arguments& arguments, Words operators);

}  // namespace fla_verify::cli
