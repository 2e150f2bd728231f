// A convolution's state is a window of its last inputs. Ours has W columns, of which no output reads the
// oldest. Under conv_state=short a kernel has only the other W - 1.
#pragma once

#include "reference/core/call.h"
#include "verify/formats/conventions/convention.h"

namespace fla_verify {

// The size of a short state. Only a kernel's description has this option.
inline constexpr const char* kShortWindowOption = "state_len";

// Whether it has a state [N, D, W] beside a weight [D, W].
bool is_convolution(const Operator& op);

bool has_short_window(const Operator& op, const Convention& convention);

int64_t window_width(const Call& call);  // W

// Throws InputError unless a call in a kernel's description has states of W - 1 columns.
void require_short_window(const Call& spelled);

// Gives the states of a kernel's description their own, shorter axis.
void shorten_window(Operator& description);

// Of any tensors of the operator, these change the states and their gradients.
Tensors without_oldest_column(const Operator& op, Tensors tensors);
Tensors with_oldest_column_of_zeros(const Operator& op, Tensors tensors);

// A kernel's results, with the column that it never had taken from the definition.
Tensors with_exact_oldest_column(const Call& call, Tensors results);

}  // namespace fla_verify
