#pragma once

#include <stdexcept>
#include <string>

namespace fla_verify::gpu {

// Why a call did not run. what() names the argument and what arrived, then the cause and the fix.
// Arguments are checked before anything is launched, so after kInvalid or kUnsupported no output has changed.
class Error : public std::runtime_error {
 public:
  enum class Kind {
    kInvalid,      // the call has no meaning
    kUnsupported,  // the call is legal, but this kernel cannot serve it
    kDevice,       // CUDA reported a failure
  };

  Error(Kind kind, const std::string& problem, const std::string& cause, const std::string& fix)
      : std::runtime_error(problem + "\n  cause: " + cause + "\n  fix:   " + fix), kind_(kind) {}

  Kind kind() const { return kind_; }

 private:
  Kind kind_;
};

}  // namespace fla_verify::gpu
