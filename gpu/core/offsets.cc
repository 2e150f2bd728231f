#include "gpu/offsets.h"

#include <vector>

#include "gpu/core/check.h"
#include "gpu/core/runtime.h"

namespace fla_verify::gpu {
namespace {

template <class Index>
std::vector<int64_t> read_offsets(const Input& tensor, Stream stream) {
  std::vector<Index> host(tensor.shape[0]);
  copy_to_host(host.data(), tensor.data, sizeof(Index), tensor.strides[0] * int64_t{sizeof(Index)},
               tensor.shape[0], stream);
  return {host.begin(), host.end()};
}

}  // namespace

void validate_offsets(const Input& cu_seqlens, int64_t tokens, Stream stream) {
  if (!cu_seqlens) return;
  const Checker check("validate_offsets");
  check.sequences(cu_seqlens, 1, tokens);
  const std::vector<int64_t> offsets = cu_seqlens.dtype == DType::kInt32
                                           ? read_offsets<int32_t>(cu_seqlens, stream)
                                           : read_offsets<int64_t>(cu_seqlens, stream);
  const auto entry = [&](size_t i) {
    return "cu_seqlens[" + std::to_string(i) + "] is " + std::to_string(offsets[i]);
  };
  if (offsets[0] != 0) {
    check.invalid(entry(0) + ", but must be 0.", "the first sequence starts at the first token.",
                  "put 0 before the running sum of the lengths.");
  }
  for (size_t i = 1; i < offsets.size(); ++i) {
    if (offsets[i] < offsets[i - 1]) {
      check.invalid(entry(i) + ", but " + entry(i - 1) + ".", "offsets never decrease.",
                    "pass the running sum of the lengths, not the lengths.");
    }
    if (offsets[i] > tokens) {
      check.invalid(entry(i) + ", but T=" + std::to_string(tokens) + ".",
                    "a sequence ends past the last token.", "make the lengths sum to at most T.");
    }
  }
}

}  // namespace fla_verify::gpu
