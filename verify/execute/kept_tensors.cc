#include "verify/execute/kept_tensors.h"

#include <vector>

#include "verify/plugin/bytes.h"

namespace fla_verify {
namespace {

constexpr std::size_t kWorthKeeping = 8 << 20;

// More than this is kept only as the arguments of the last call, which the verifier holds anyway.
bool is_too_much(const Tensors& kept) {
  constexpr std::size_t kMostBytes = 256 << 20;
  std::size_t bytes = 0;
  for (const auto& [name, tensor] : kept) bytes += tensor.bytes().size();
  return bytes > kMostBytes;
}

bool is_kept(const Tensors& kept, const std::string& name, const Tensor& tensor) {
  const auto earlier = kept.find(name);
  return earlier != kept.end() && earlier->second.dtype() == tensor.dtype() &&
         earlier->second.shape() == tensor.shape() && same_bytes(earlier->second.bytes(), tensor.bytes());
}

// Tensors that bring no new large one, as the laws' short calls do, leave `kept` as it is. Returns whether
// they replaced it.
bool transfer_unless_kept(Channel& channel, Tensors& tensors, Tensors& kept) {
  std::vector<std::string> names;
  bool replace = is_too_much(kept);
  for (const auto& [name, tensor] : tensors) {
    if (tensor.bytes().size() < kWorthKeeping) continue;
    if (is_kept(kept, name, tensor)) {
      names.push_back(name);
    } else {
      replace = true;
    }
  }
  channel(names, replace);

  Tensors reused;
  for (const std::string& name : names) {
    if (!kept.contains(name)) throw ChannelBroken("a garbled message");
    reused[name] = kept[name];
    tensors.erase(name);
  }
  if (replace) kept.clear();  // before the new ones take their memory
  channel(tensors);
  tensors.merge(reused);
  if (replace) kept = tensors;
  return replace;
}

}  // namespace

void KeptTensors::transfer_arguments(Channel& channel, Tensors& arguments) {
  if (transfer_unless_kept(channel, arguments, arguments_)) results_.clear();
}

void KeptTensors::transfer_results(Channel& channel, const std::string& variant, Tensors& results) {
  Tensors& kept = results_[variant];
  transfer_unless_kept(channel, results, kept);
  if (is_too_much(kept)) kept.clear();
}

}  // namespace fla_verify
