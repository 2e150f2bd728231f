// The findings of one command. Every format (terminal, JSON, HTML, JUnit, Markdown) is made from this.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "verify/findings/verdict.h"

namespace fla_verify {

// A failed check other than the comparison with the oracle.
struct Finding {
  std::string check;  // "memory", "error", or a law's name such as "causality"
  std::string tensor;
  std::string message;
};

// A verdict's ratio; without one, infinity for a failure and else 0.
double severity(const TensorVerdict& tensor);

// A kernel's refusal of a case, or of a part of it.
struct Refusal {
  std::string declined;  // a case line
  std::string taken;  // the nearest case that it takes, if one was found; the same if only the backward fails
  std::string message;
  bool declared = false;       // it follows from the kernel's signature or from a declaration
  bool unimplemented = false;  // it raised NotImplementedError, which may not be meant as a limit
};

// The check that a sequence gets the same bits alone, in any batch and in any packing.
inline constexpr const char* kBatchInvariance = "batch_invariance";

inline bool names_configuration(std::string_view autotune) {
  return autotune.find(':') != std::string_view::npos;
}

// One case on one kernel.
struct CaseReport {
  std::string name;  // the case line, or the file
  std::string op;
  std::string variant;
  Status status = Status::skipped;
  std::string message;  // why it was skipped or inconclusive, or how it crashed
  std::string printed;  // by the worker
  std::string precision;
  std::vector<TensorVerdict> tensors;
  std::vector<Finding> findings;
  std::vector<std::string> checks;       // the laws and memory checks that ran
  std::vector<int64_t> sequence_starts;  // among the B * T tokens, for pictures
  int64_t index = -1;                    // in its operator's stream of fuzz cases

  // Of a failure; each is empty unless known.
  std::string shrunk;              // the smallest case line that still fails
  std::vector<std::string> after;  // case lines that must run first, in the same worker
  std::string where, needs, cause, fix;
  std::string replay;      // a command, quoted for a POSIX shell
  std::string signature;   // failures that share one are taken for the same fault
  bool duplicate = false;  // an earlier case has the same signature
  bool known = false;      // on the --known list: reported, but does not fail the run

  std::vector<Refusal> refusals;     // of this case, or of the one that it stands in for
  std::vector<std::string> missing;  // results that the kernel neither gave nor declared omitted
  std::string unused_results;        // a clause on what it returned that is no result of the operator
  bool not_run = false;              // the verifier could not make a call; `message` says why

  std::vector<std::string>
      batch_dependent;  // results whose bits changed with the other sequences of the call

  // Of autotuners, each as in "my_kernel: BK=64, num_warps=4": those that ran, and the rest that were
  // offered.
  std::vector<std::string> configurations, other_configurations;
  std::string configuration;  // of a failure: the one that it needs, or else the --autotune that shows it

  // Among the tensors that passed or failed, the one furthest over its limit, or nearest to it. A failure
  // without a ratio counts as infinitely far. Null if there is none.
  const TensorVerdict* worst_tensor() const;
  double worst_ratio() const;  // its severity, or 0

  // The lines that replay a failure: those of `after`, then the smallest.
  std::vector<std::string> replay_lines() const;
};

// How often one feature of the cases, such as "gate=steep", was judged conclusively.
struct Coverage {
  std::map<std::string, int64_t> features;
  int64_t pairs_seen = 0, pairs_possible = 0;
};

// Something that a run never judged.
struct Gap {
  std::string op;
  std::string what;      // "packed sequences"
  std::string cause;     // "pinned", "declared", "declined", "inconclusive" or "unreached"
  std::string why;       // the cause in words
  std::string limit;     // of "declined": the limit that would declare it
  bool implied = false;  // by another gap, as empty sequences are by packed ones
};

// Rows of text that a command adds to its report: timings, a self-test's catches, a gradient check.
struct Table {
  std::string title;
  std::string caption;
  std::vector<std::string> columns;
  std::vector<std::vector<std::string>> rows;
};

// Quantities along the tokens of one sequence, for a page to draw.
struct Plot {
  std::string title;
  std::map<std::string, std::vector<float>> lines;  // by name; a value for every `step` tokens
  int64_t step = 1;
  int64_t mark = -1;            // a token to point at
  std::optional<double> limit;  // a level to draw
  bool logarithmic = false;
};

enum class Verdict { pass, fail, inconclusive };

struct Report {
  std::string command;
  std::string implementation;
  std::map<std::string, std::string> environment;  // "fla-verify", "cpu", "device", "versions"
  std::map<std::string, std::string> settings;     // "seed", "shard", "convention"
  std::vector<std::string> operators;              // those asked for: each needs a conclusive pass
  std::vector<CaseReport> cases;
  std::map<std::string, Coverage> coverage;  // by operator
  std::vector<Table> tables;
  std::vector<Plot> plots;
  std::vector<std::string> notes;
  std::string diagnosis;   // of `diagnose`, as a keyword; its one case is then shown whatever its status
  std::string headline;    // a command's own one-line conclusion, if it has one
  std::string incomplete;  // why this run cannot be a pass: "interrupted", "shard 2/4 is missing"
  double seconds = 0;

  // Of `check`, `fuzz` and their merges: see verify/check/suite/scope.h.
  std::string selection;                     // how the cases were chosen: "suite", "random" or "given"
  std::map<std::string, std::string> scope;  // what the judged cases cover, by operator and under "all"
  std::vector<Gap> gaps;
  std::vector<std::string> unverified;  // what was asked for and not judged, each with its fix

  // fail: a case failed and is not known. pass: none did, the run is complete, nothing is unverified, and
  // every operator has a conclusive pass. Else inconclusive.
  Verdict verdict() const;
  int exit_code() const;  // 0, 1 or 3

  // Appends a case, and now and then drops the error maps that no page will show, so that a long run
  // stays small.
  void add(CaseReport report);

  // Keeps the maps of the first failures that are no duplicates, and of each operator's closest call. A
  // report of a few cases keeps all.
  void drop_unused_maps();
};

std::string_view name_of(Verdict verdict);

// The reports of each case, which follow each other: one for each variant.
std::vector<std::span<const CaseReport>> by_case(std::span<const CaseReport> reports);

// A report with its environment filled in, as far as this process knows it.
Report start_report(std::string command);

// The status that these verdicts give a case: fail if any fails; else inconclusive if any is; skipped if
// all are; else pass.
Status combined_status(const std::vector<TensorVerdict>& tensors);

}  // namespace fla_verify
