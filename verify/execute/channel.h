// Values over the socket to a child process. Both ends are the same build on the same
// machine, so numbers travel as their bytes.
#pragma once

#include <functional>
#include <ranges>
#include <span>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <vector>

#include "reference/tensor/tensor.h"

namespace fla_verify {

// The other end is gone, or sent nonsense.
class ChannelBroken : public std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Calling a channel on values sends them or receives into them, so a single transfer() describes a type for
// both ends.
class Channel {
 public:
  // `wait` returns when the socket may be ready for these poll() events, or throws. Without it, transfers
  // block.
  explicit Channel(int socket, std::function<void(short)> wait = {})
      : socket_(socket), wait_(std::move(wait)) {}

  template <class... Values>
  void send(Values... values) {
    sending_ = true;
    (*this)(values...);
    flush();
    sending_ = false;
  }

  template <class Value>
  Value receive() {
    Value value{};
    (*this)(value);
    return value;
  }

  template <class... Values>
  void operator()(Values&... values) {
    (transfer(*this, values), ...);
  }

  bool sending() const { return sending_; }
  void bytes(std::span<std::byte> data);
  std::size_t count(std::size_t size);  // transfers a container's size

 private:
  void flush();
  void move_all(std::span<std::byte> data);

  int socket_;
  std::function<void(short)> wait_;
  bool sending_ = false;
  std::vector<std::byte> pending_;
};

template <class Value>
  requires std::is_arithmetic_v<Value> || std::is_enum_v<Value>
void transfer(Channel& channel, Value& value) {
  channel.bytes(std::as_writable_bytes(std::span(&value, 1)));
}

void transfer(Channel& channel, std::string& text);
void transfer(Channel& channel, Tensor& tensor);

template <class Value>
void transfer(Channel& channel, std::vector<Value>& values) {
  values.resize(channel.count(values.size()));
  for (Value& value : values) channel(value);
}

template <class Value>
void transfer(Channel& channel, std::map<std::string, Value, std::less<>>& values) {
  const auto names = std::views::keys(values);
  std::vector<std::string> keys(names.begin(), names.end());
  channel(keys);
  for (const std::string& key : keys) channel(values[key]);
}

}  // namespace fla_verify
