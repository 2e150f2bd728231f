// Values over the socket between the verifier and a worker. Both ends are the same build on the same
// machine, so numbers travel as their bytes.
#pragma once

#include <cstdint>
#include <functional>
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

// One direction of the socket. Calling it on values sends them, or receives into them, so a single
// function describes a message for both ends.
class Channel {
 public:
  enum class Direction { send, receive };

  // `wait` returns when the socket may be ready, or throws. Without it, transfers block.
  Channel(int socket, Direction direction, std::function<void()> wait = {})
      : socket_(socket), direction_(direction), wait_(std::move(wait)) {}

  template <class... Values>
  Channel& operator()(Values&... values) {
    (transfer(*this, values), ...);
    return *this;
  }
  void flush();

  bool sending() const { return direction_ == Direction::send; }
  void bytes(std::span<std::byte> data);
  std::size_t count(std::size_t size);  // transfers a container's size

 private:
  void move_all(std::span<std::byte> data);

  int socket_;
  Direction direction_;
  std::function<void()> wait_;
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
  std::vector<std::string> keys;
  keys.reserve(values.size());
  for (const auto& entry : values) keys.push_back(entry.first);
  channel(keys);
  for (const std::string& key : keys) channel(values[key]);
}

}  // namespace fla_verify
