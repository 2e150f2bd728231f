// The six recurrences. For each token a state S of K x V decays, is written, and is read as o = S^T (scale
// q):
//
//                      g                decay                  write
//   gated_oja_rule     [B, T, HV, V]    S <- S diag(exp g)     S += beta (k - S v) v^T
//   delta_rule         none                                    S += beta k (v - S^T k)^T
//   gated_delta_rule   [B, T, HV]       S <- exp(g) S          the same
//   kda                [B, T, HV, K]    S <- diag(exp g) S     the same
//   simple_gla         [B, T, HV]       S <- exp(g) S          S += k v^T
//   gla                [B, T, HV, K]    S <- diag(exp g) S     the same
//
// See docs/operators.md and docs/serving.md for the arguments, and docs/kernels/ for the kernels.
#pragma once

#include <optional>

#include "gpu/error.h"
#include "gpu/tensor.h"

namespace fla_verify::gpu {

enum class Recurrence { kGatedOjaRule, kDeltaRule, kGatedDeltaRule, kKda, kSimpleGla, kGla };

enum class RecurrenceKernel {
  kAuto,       // whichever of the two is faster, among those that serve the call
  kChunk,      // on tensor cores; needs 16-bit q, k and v, and one beta for each head
  kRecurrent,  // token by token in fp32; serves every call
};

struct RecurrenceArgs {
  Recurrence op = Recurrence::kGatedOjaRule;

  Input q, k;           // [B, T, H, K], K <= 256
  Input v;              // [B, T, HV, V], V <= 256
  Input g;              // as above, optional: log decays from -inf to 0, or raw gates with A_log
  Input beta;           // [B, T, HV], or with a last axis: K for Oja, else V; optional; not for GLA
  Input initial_state;  // [N, HV, K, V], any float type, optional; K or V may be the contiguous axis
  Input cu_seqlens;     // [N + 1], optional
  Input A_log;          // [HV], optional
  Input dt_bias;        // g's shape without B and T, optional with A_log
  // [N], optional. Both states are then one pool [slots, HV, K, V], passed twice. An index outside the pool
  // marks padding: it touches no slot, and its tokens get zeros.
  Input state_indices;

  Output o;            // [B, T, HV, V]
  Output final_state;  // [N, HV, K, V], any float type, optional; it may be initial_state itself

  std::optional<float> scale;  // K^-1/2 if absent
  std::optional<float> lower_bound;
  bool use_q_l2norm = false;
  bool use_k_l2norm = false;
  bool beta_is_logit = false;
  bool allow_neg_eigval = false;
  bool forward_only = false;  // promises that no backward follows, which saves time and workspace
  RecurrenceKernel kernel = RecurrenceKernel::kAuto;

  // The rest is for serving: all optional, and with no backward. States have any float type and strides. A
  // store to a slot outside the pool is left out. No sequence may store to a slot that another reads or
  // stores to, nor twice to one slot.

  Input has_initial_state;    // [N]; where it is 0 the sequence starts from zeros
  Input final_state_indices;  // [N]: the slot that gets the final state, in place of the one that was read
  // [N]. Makes state_indices a table [N, S]. A sequence starts from the slot in column max(count - 1, 0), and
  // stores the state after its token t in that of column t.
  Input num_accepted_tokens;
  // [B, T]: the slot that gets the state after each token. Only final_state_indices then stores a final one.
  Input token_state_indices;
  // [B, T]. Each token follows this earlier token of its sequence or, if that is negative, the initial state.
  Input parent_tokens;
  bool disable_state_update = false;  // leaves the pool as it is; final_state may then be absent

  Output token_states;                               // [B * T, HV, K, V]: the state after each token
  std::optional<int64_t> token_states_batch_stride;  // if it is not T times that of a token

  Input checkpoint_offsets;  // [N]
  Output checkpoint_state;   // [N, HV, K, V]: the state after so many tokens; unwritten where that is 0
  // [NC, HV, K, V]. For each sequence in turn, the state after each whole interval; or, with
  // checkpoints_before, before each interval, whole or not. Packed sequences' states past NC are left out.
  Output checkpoints;
  int checkpoint_interval = 64;  // the chunked kernel needs a multiple of 64
  bool checkpoints_before = false;

  // A sequence then gets the same bits in any batch and packing, and when it is split at a multiple of 64
  // tokens with an fp32 state between the calls. That holds for each of the two kernels, not across them. It
  // allows a backward.
  bool batch_invariant = false;

  // For context parallelism: [n] each, optional. They list the sequences that go on in another call, and
  // those that began in one. The first makes the forward follow summarize(), and the second the backward
  // follow summarize_backward(). Both need the chunked kernel.
  Input unfinished_sequences, resumed_sequences;
};

// Each has the shape of the tensor that it belongs to. An absent cotangent is zero. Each floating input
// that is present needs its gradient, in its own type.
struct RecurrenceGradients {
  Input d_o, dfinal_state;
  Output dq, dk, dv, dg, dbeta, dinitial_state, dA_log, ddt_bias;
};

struct RecurrencePlan {
  RecurrenceKernel kernel;  // never kAuto
  size_t forward_workspace_bytes;
  size_t saved_bytes;  // of the forward's workspace, which the backward reads: all of it, or none
  size_t backward_workspace_bytes;
};

// Checks the arguments and says how they will be served. It reads no device memory.
RecurrencePlan plan(const RecurrenceArgs& args);

void recurrence(const RecurrenceArgs& args, const Workspace& workspace, Stream stream);

// Follows a forward with the same arguments. That call's inputs and the saved bytes of its workspace must be
// as it left them, so it must not have updated its state in place.
void recurrence_backward(const RecurrenceArgs& args, const RecurrenceGradients& gradients,
                         const Workspace& saved, const Workspace& workspace, Stream stream);

// Let M be S for Oja's rule and S^T for the others, of Y x X. A sequence maps the M that it starts from to
// M F + E, and the cotangent of its last M to that of its first as dM F^T + D.
//
// These two do the part of a forward, or of a backward, that needs no initial_state or dfinal_state. The
// caller may then fill that tensor, and goes on with the same arguments and the workspace as it was left.
// `summaries` is fp32. It gets [n, HV, Y + X, X], E above F, for each of unfinished_sequences; or D as
// [n, HV, Y, X] for each of resumed_sequences.
void summarize(const RecurrenceArgs& args, const Output& summaries, const Workspace& workspace,
               Stream stream);
void summarize_backward(const RecurrenceArgs& args, const RecurrenceGradients& gradients,
                        const Output& summaries, const Workspace& saved, const Workspace& workspace,
                        Stream stream);

}  // namespace fla_verify::gpu
