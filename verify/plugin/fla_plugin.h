/* The interface between fla-verify and a kernel. Plain C; needs only DLPack.
 *
 * A plugin is a shared library that exports fla_plugin_entry(). For each case the verifier calls
 *
 *   plan      may this variant serve the call, at what precision, with how much memory?
 *   forward   reads the inputs and writes the outputs;
 *   backward  reads the inputs, the outputs and the cotangents, and writes the gradients.
 *
 * The verifier owns all memory. Outputs, gradients and the workspace hold junk on entry. Strides are in
 * elements and are always given; they need not be dense, and a pointer may be aligned to its element only.
 * Refuse in `plan` what you do not support.
 *
 * Structs grow only at their end, and each that may grow starts with its size, so a plugin built against
 * this header works with every later release.
 */
#ifndef FLA_PLUGIN_H
#define FLA_PLUGIN_H

#include <dlpack/dlpack.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#ifdef __cplusplus
extern "C" {
#endif

#define FLA_PLUGIN_VERSION 1
#define FLA_MESSAGE_BYTES 1024

/* What plan, forward and backward return. With any but FLA_OK, put the reason in call->message. */
enum { FLA_OK = 0, FLA_UNSUPPORTED = 1, FLA_ERROR = 2 };

/* Bits of FlaTensor.access. A tensor with both is updated in place. */
enum { FLA_READ = 1, FLA_WRITE = 2 };

/* The coarsest rounding that a kernel applies to intermediate values. The default is that of the input
 * type with the fewest mantissa bits. */
enum {
  FLA_PRECISION_DEFAULT = 0,
  FLA_PRECISION_FP64 = 1,
  FLA_PRECISION_FP32 = 2,
  FLA_PRECISION_TF32 = 3,
  FLA_PRECISION_FP16 = 4,
  FLA_PRECISION_BF16 = 5
};

/* DLDataType.code of the fp8 types, as in DLPack 1.1. Only states have them. E4M3 is the type without
 * infinities (e4m3fn), and neither has a scale. */
enum { FLA_FLOAT8_E4M3 = 10, FLA_FLOAT8_E5M2 = 12 };

typedef struct FlaTensor {
  const char* name; /* as in docs/operators.md: "q", "cu_seqlens", "o", "do", "dq" */
  DLTensor tensor;  /* byte_offset is 0 */
  uint32_t access;  /* in the step that is being called */
} FlaTensor;

typedef struct FlaOption {
  const char* name;
  const char* text; /* "0.125", "true", "fp32" */
  double number;    /* the same as a number; 1 or 0 for a flag, 0 for a type */
} FlaOption;

typedef struct FlaCall {
  size_t size;
  const char* op;
  const char* variant;

  /* An optional tensor that is absent is not listed; an absent cotangent means zero. `plan` and `backward`
   * see inputs, outputs, cotangents and gradients; `forward` sees inputs and outputs. In `plan`, a data
   * pointer has the alignment of the real one, but must not be followed. */
  const FlaTensor* tensors;
  size_t tensor_count;

  /* Defaults are filled in, `scale` included. An option that has no value is not listed. */
  const FlaOption* options;
  size_t option_count;

  int32_t needs_backward; /* whether `backward` follows `forward` */

  void* workspace; /* scratch for one step, aligned to 256 bytes */
  size_t workspace_bytes;
  void* saved; /* kept from `forward` to `backward`, aligned to 256 bytes */
  size_t saved_bytes;

  void* stream;  /* the cudaStream_t to work on, in the device's primary context; NULL on the CPU */
  char* message; /* FLA_MESSAGE_BYTES for the reason of a refusal or an error, or a remark to show if the case
                    fails */
} FlaCall;

/* All but `size` are zero when `plan` is called. */
typedef struct FlaPlan {
  size_t size;
  int32_t precision;        /* FLA_PRECISION_* */
  int32_t nondeterministic; /* nonzero if reruns may differ in their last bits, as with atomic sums */
  size_t forward_workspace_bytes;
  size_t backward_workspace_bytes;
  size_t saved_bytes;
  const char* omitted; /* results never written, such as "z,dbeta", which are reported as skipped */
  /* With FLA_UNSUPPORTED, `omitted` may name the optional tensors that are the reason, such as
   * "initial_state,dfinal_state". The case is then tried without them. */
  int32_t
      batch_invariant; /* nonzero if a sequence gets the same bits alone, in any batch and in any packing */
} FlaPlan;

/* One kernel: an operator, and a name that tells it from the plugin's other kernels for that operator. */
typedef struct FlaVariant {
  const char* op;
  const char* name;
} FlaVariant;

typedef struct FlaPlugin {
  size_t size;
  uint32_t version; /* FLA_PLUGIN_VERSION */
  const char* name;
  int32_t device_type; /* kDLCPU or kDLCUDA: where the tensors must be */

  /* Where several variants can serve a call, the first is the one that users get. */
  const FlaVariant* variants;
  size_t variant_count;

  int (*plan)(const FlaCall* call, FlaPlan* plan);
  int (*forward)(const FlaCall* call);
  int (*backward)(const FlaCall* call); /* NULL if there is none */

  /* The inputs and options of docs/serving.md that `plan` knows, such as "state_dtype,has_initial_state", or
   * NULL. The plugin never sees a call that has any other. */
  const char* serving;
} FlaPlugin;

__attribute__((visibility("default"))) const FlaPlugin* fla_plugin_entry(void);

/* NOLINTBEGIN(modernize-use-nullptr): this header is C */

/* The tensor with this name, or NULL if it is absent. */
static inline const DLTensor* fla_tensor(const FlaCall* call, const char* name) {
  for (size_t i = 0; i < call->tensor_count; ++i) {
    if (strcmp(call->tensors[i].name, name) == 0) return &call->tensors[i].tensor;
  }
  return NULL;
}

/* The option with this name, or NULL if it has no value. */
static inline const FlaOption* fla_option(const FlaCall* call, const char* name) {
  for (size_t i = 0; i < call->option_count; ++i) {
    if (strcmp(call->options[i].name, name) == 0) return &call->options[i];
  }
  return NULL;
}

/* NOLINTEND(modernize-use-nullptr) */

#ifdef __cplusplus
}
#endif

#endif /* FLA_PLUGIN_H */
