// Each variant and each rerun gets the same arguments, and a rerun mostly gives the same results. The socket
// to a worker is slow for large tensors, so both its ends keep the last ones, and a tensor whose bits they
// hold already travels as its name.
#pragma once

#include <map>
#include <string>

#include "verify/execute/channel.h"

namespace fla_verify {

// One end's. Both functions send or receive, as the channel does.
class KeptTensors {
 public:
  void transfer_arguments(Channel& channel, Tensors& arguments);
  void transfer_results(Channel& channel, const std::string& variant, Tensors& results);

 private:
  Tensors arguments_;
  std::map<std::string, Tensors> results_;  // by variant
};

}  // namespace fla_verify
