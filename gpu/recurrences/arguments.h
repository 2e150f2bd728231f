// What tells the six recurrences' arguments apart, and their checks.
#pragma once

#include <array>

#include "gpu/recurrences/recurrence.h"

namespace fla_verify::gpu {

enum class GateKind { kNone, kPerHead, kPerKeyChannel, kPerValueChannel };

struct RecurrenceTraits {
  Recurrence op;
  const char* name;
  const char* gate_name;
  GateKind gate;
  bool erases;  // whether a write takes out what the state predicts; only then is there a beta
};

inline constexpr std::array<RecurrenceTraits, 6> kRecurrences = {{
    {Recurrence::kGatedOjaRule, "gated_oja_rule", "gv", GateKind::kPerValueChannel, true},
    {Recurrence::kDeltaRule, "delta_rule", "g", GateKind::kNone, true},
    {Recurrence::kGatedDeltaRule, "gated_delta_rule", "g", GateKind::kPerHead, true},
    {Recurrence::kKda, "kda", "g", GateKind::kPerKeyChannel, true},
    {Recurrence::kSimpleGla, "simple_gla", "g", GateKind::kPerHead, false},
    {Recurrence::kGla, "gla", "g", GateKind::kPerKeyChannel, false},
}};

const RecurrenceTraits& traits_of(Recurrence op);

// Whether final_state gets each sequence's last state.
bool stores_final_state(const RecurrenceArgs& args);
// Whether tokens form a tree, or the state after any of them may be stored.
bool has_drafts(const RecurrenceArgs& args);
// Whether the forward or the backward follows a summary.
bool is_summarized(const RecurrenceArgs& args);

void check_arguments(const RecurrenceArgs& args);
void check_gradients(const RecurrenceArgs& args, const RecurrenceGradients& gradients);
void check_summaries(const RecurrenceArgs& args, const Output& summaries, bool backward);

}  // namespace fla_verify::gpu
