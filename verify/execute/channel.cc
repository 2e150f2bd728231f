#include "verify/execute/channel.h"

#include <poll.h>
#include <sys/socket.h>

#include <cerrno>

#include "verify/text/lists.h"

namespace fla_verify {

void Channel::bytes(std::span<std::byte> data) {
  constexpr std::size_t kWorthGathering = 16 << 10;
  if (sending_ && data.size() <= kWorthGathering) {
    append(pending_, data);
    return;
  }
  flush();
  move_all(data);
}

void Channel::flush() {
  move_all(pending_);
  pending_.clear();
}

std::size_t Channel::count(std::size_t size) {
  constexpr std::size_t kLargest = 1 << 24;
  (*this)(size);
  if (!sending_ && size > kLargest) throw ChannelBroken("a garbled message");
  return size;
}

void Channel::move_all(std::span<std::byte> data) {
  const int flags = wait_ ? MSG_DONTWAIT : 0;
  while (!data.empty()) {
    const ssize_t moved = sending_ ? ::send(socket_, data.data(), data.size(), flags | MSG_NOSIGNAL)
                                   : recv(socket_, data.data(), data.size(), flags);
    if (moved > 0) {
      data = data.subspan(moved);
    } else if (moved < 0 && errno == EAGAIN && wait_) {
      wait_(sending_ ? POLLOUT : POLLIN);
    } else if (moved == 0 || errno != EINTR) {
      throw ChannelBroken("a closed connection");
    }
  }
}

void transfer(Channel& channel, std::string& text) {
  text.resize(channel.count(text.size()));
  channel.bytes(std::as_writable_bytes(std::span(text)));
}

void transfer(Channel& channel, Tensor& tensor) {
  DType dtype = tensor.dtype();
  Shape shape = tensor.shape();
  channel(dtype, shape);
  if (!channel.sending()) tensor = Tensor(dtype, shape);
  channel.bytes(tensor.bytes());
}

}  // namespace fla_verify
