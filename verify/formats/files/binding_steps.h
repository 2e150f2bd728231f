// The steps of bind_dump() after the tensors have their names. These throw InputError.
#pragma once

#include "verify/formats/files/binding.h"

namespace fla_verify {

// Metadata keys that only dumps have.
inline constexpr const char* kHeadFirst = "head_first";       // [B, heads, T, dim]
inline constexpr const char* kStateVFirst = "state_v_first";  // [N, heads, V, K]
// Operators activate a gate whenever A_log is given. flash-linear-attention does so only under this flag.
inline constexpr const char* kGateInKernel = "use_gate_in_kernel";

// SGLang's tensor that says in which row of a scratch pool each sequence's drafts have their states.
inline constexpr const char* kDraftRows = "intermediate_state_indices";

// The value that the reader of pickles leaves in place of an object that it skips.
inline constexpr std::string_view kSkipped = "<skipped>";

bool is_none(std::string_view text);  // as Python or JSON spell it

// A case file's metadata for this dump, with the three keys above where they are stated.
Metadata bind_values(const Operator& op, const Dump& dump, const BindSettings& settings,
                     std::vector<std::string>& notes);

// Moves scalar tensors that name an option to the values, and lists that name an input to the tensors: each
// format can hold only one of the two.
Dump sort_scalars(const Operator& op, Dump dump);

// Brings the tensors to the description's axes, by kHeadFirst and kStateVFirst, which it removes, or else by
// their shapes. A case file is taken as it is whenever its shapes agree.
void restore_axes(Bound& bound, bool case_file);

// The axes of an operator's tensor with this rank; empty if it cannot have that rank.
std::vector<std::string> axes_of(const Operator& op, std::string_view tensor, int rank);

// Makes the tensors say what kGateInKernel does, and removes it. `rate_is_none` is whether the call is known
// to have had no A_log, which then stands for 0.
void apply_gate_flag(Bound& bound, bool rate_is_none);

// Gives A_log, dt_bias and their gradients the description's axes. Kernels take them flat, or with axes of
// size 1 for broadcasting.
void restore_gate_shapes(Bound& bound);

// Undoes a conversion to float32 or float64, which is how bf16 gets into NumPy, where the stored values show
// it. No type is restored that is coarser than a stated precision. With `needs_output`, inputs alone are no
// evidence: someone may have chosen round numbers for an fp32 kernel.
void restore_types(Bound& bound, bool needs_output);

// Under autocast, the inputs of the main type differ among themselves or from the output. They are widened to
// one type, and the narrowest gives the precision unless one is stated.
void unify_types(Bound& bound);

// Engines keep what belongs to drafts as [sequences, drafts, ...], and states by chunk as [B, chunks, ...].
// This gives them the description's leading axes.
void restore_stored_states(Bound& bound, const Dump& dump);

// Reads a convolution's and a norm's tensors in the shapes that their layers give them.
void restore_layer_shapes(Bound& bound);

// Sets the options that an engine's call shows only by its tensors: the states' type, which states are
// returned, and whether beta is a logit.
void infer_engine_options(Bound& bound);

}  // namespace fla_verify
