// A libFuzzer harness for the readers. $FLA_VERIFY_READER picks one; `run` in this folder builds and starts
// it.
#include <cstdint>
#include <cstdlib>
#include <functional>
#include <map>
#include <string>

#include "verify/testing/readers.h"

namespace {

using namespace fla_verify::testing;

std::function<bool(const std::string&)> chosen_reader() {
  const std::map<std::string, std::function<bool(const std::string&)>> readers = {
      {"binary", read_binary},
      {"description", [](const std::string& text) { return read_description(text, text.starts_with('#')); }},
      {"case-line", read_case_line},
      {"report", read_json_report}};
  const char* name = std::getenv("FLA_VERIFY_READER");
  return readers.at(name == nullptr ? "binary" : name);
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, std::size_t size) {
  static const auto read = chosen_reader();
  read(std::string(reinterpret_cast<const char*>(data), size));
  return 0;
}
