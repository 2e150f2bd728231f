// What a report says, in words and tables that do not depend on the format they are shown in.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "verify/findings/report.h"

namespace fla_verify {

// A label and its text, such as {"where", "head 1, tokens 0–511"}.
using Facts = std::vector<std::pair<std::string, std::string>>;

// A failure, and the later ones that share its signature.
struct Fault {
  const CaseReport* first = nullptr;
  int64_t repeats = 0;
};

// New faults come before known ones; otherwise they are in the order in which they were found.
std::vector<Fault> faults_of(const Report& report);

std::string kernel_name(const CaseReport& c);   // "based", or "based (chunk)"
std::string status_label(const CaseReport& c);  // "FAIL", "KNOWN"
std::string verdict_label(Verdict verdict);     // "PASS", "FAIL", "NOT VERIFIED"

std::string describe_location(const Location& at);  // "sequence 0, head 1, token 512"

// "dv is 31× over its limit; o, dq and dk pass"
std::string describe_case(const CaseReport& c);

// Everything that is known of a fault, in the order in which it is read: case, where, needs, cause, replay.
Facts facts_of(const Fault& fault);

// "cpu on Intel Xeon": which implementation ran, and on what. Empty if none did.
std::string what_ran(const Report& report);

// One row for each kernel: counts, the worst passing ratio and the strength of the pass.
Table summary_table(const Report& report);

// One row for each kernel and precision: the plain relative errors, and the finest precision that was met.
Table accuracy_table(const Report& report);

// Why cases were skipped or inconclusive, and which results were not judged, most frequent first.
Facts unjudged(const Report& report);

// Each operator's scope, where there are several and the last line can only sum them up.
Facts scope_facts(const Report& report);

// For each kernel that was tried, whether a sequence's bits depend on the rest of its call.
Facts batch_invariance_facts(const Report& report);

// Those three, then the notes, what ran, and the settings.
Facts closing_facts(const Report& report);

// The last line, in conclusion.cc. First comes the reason: "2 of 400 cases failed, with 1 distinct fault". A
// case counts once, however many variants ran it.
std::string verdict_reason(const Report& report);

// "Judged gla: bf16; K = V = 128; ... Never judged: packed sequences (...)." Of one operator, or of all.
// Empty if nothing was judged, or if the command has a headline of its own.
std::string verdict_scope(const Report& report, const std::string& op = "");

std::string conclusion(const Report& report);  // the reason, then the scope

// One row for each result of a case.
Table tensor_table(const CaseReport& c);

}  // namespace fla_verify
