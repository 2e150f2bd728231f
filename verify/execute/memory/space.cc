#include "verify/execute/memory/space.h"

#include <algorithm>

#include "verify/plugin/bytes.h"

namespace fla_verify {

void MemorySpace::write(Address to, std::span<const std::byte> from) {
  for (std::size_t done = 0; done < from.size(); done += kPieceBytes) {
    overwrite({to + done, std::min(kPieceBytes, from.size() - done)}, [&](std::span<std::byte> piece) {
      copy_bytes(from.subspan(done, piece.size()), piece.data());
    });
  }
}

void MemorySpace::read(Address from, std::span<std::byte> to) {
  for (std::size_t done = 0; done < to.size(); done += kPieceBytes)
    copy_bytes(view({from + done, std::min(kPieceBytes, to.size() - done)}), &to[done]);
}

bool MemorySpace::holds(Address first, std::span<const std::byte> expected) {
  for (std::size_t done = 0; done < expected.size(); done += kPieceBytes) {
    const std::size_t bytes = std::min(kPieceBytes, expected.size() - done);
    if (!same_bytes(view({first + done, bytes}), expected.subspan(done, bytes))) return false;
  }
  return true;
}

}  // namespace fla_verify
