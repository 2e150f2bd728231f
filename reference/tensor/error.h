#pragma once

#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace fla_verify {

// The caller's mistake: bad usage or unreadable input. It says what arrived, why that cannot work and what
// to change. The command line prints it and exits with 2.
class InputError : public std::runtime_error {
 public:
  InputError(std::string problem, std::string cause, std::string fix);

  // The same error, with its problem prefixed by where it arose, such as a file's name.
  InputError within(std::string_view place) const;

  const std::string& problem() const { return problem_; }
  const std::string& cause() const { return cause_; }
  const std::string& fix() const { return fix_; }

 private:
  std::string problem_, cause_, fix_;
};

// The fix for a name that is not known: "did you mean 'x'? The choices are x, y, z."
std::string suggest(std::string_view given, const std::vector<std::string>& choices);

}  // namespace fla_verify
