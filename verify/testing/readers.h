// What every reader promises for any bytes at all: a result that holds together, or an InputError. The
// libFuzzer harnesses and the seeded property tests both drive these.
#pragma once

#include <stdexcept>
#include <string>

#include "reference/tensor/error.h"
#include "verify/cases/case.h"
#include "verify/formats/files/binding.h"
#include "verify/formats/files/dump.h"
#include "verify/formats/files/readers.h"
#include "verify/report/formats.h"
#include "verify/report/terminal.h"

namespace fla_verify::testing {

inline void promise(bool kept, const char* what) {
  if (!kept) throw std::logic_error(what);
}

inline Dump no_torch(const Source& /*file*/) {
  throw InputError("this is a torch.save file.", "these tests start no Python.", "use another format.");
}

inline Source source_of(const std::string& bytes) {
  return {bytes.size(), [bytes](uint64_t offset, std::span<std::byte> into) {
            bytes.copy(reinterpret_cast<char*>(into.data()), into.size(), offset);
          }};
}

inline void load_and_bind(const Dump& dump) {
  for (const auto& [name, stored] : dump.tensors) {
    if (is_readable(stored.type))
      promise(stored.load().shape() == stored.shape, "a tensor changed its shape");
  }
  BindSettings settings;
  if (named_operator(dump, settings) == nullptr) settings.set["op"] = "gated_delta_rule";
  assemble_case(bind_dump(dump, settings));
}

// Each returns whether the input was accepted.
template <class Read>
bool accepts(Read read) {
  try {
    read();
    return true;
  } catch (const InputError&) {
    return false;
  }
}

inline bool read_binary(const std::string& bytes) {
  return accepts([&] { load_and_bind(list_dump(source_of(bytes), "dump", no_torch)); });
}

// Every file that it names has 64 zero bytes.
inline bool read_description(const std::string& bytes, bool lines) {
  const OpenBeside open = [](const std::string&) { return source_of(std::string(64, '\0')); };
  return accepts([&] { load_and_bind(list_description(decode_text(bytes), "dump", lines, open)); });
}

inline bool read_case_line(const std::string& line) {
  std::optional<Case> parsed;
  if (!accepts([&] { parsed = Case::parse(line); })) return false;
  promise(Case::parse(parsed->line()) == *parsed, "a case's line gives another case");
  return true;
}

inline bool read_json_report(const std::string& text) {
  Report report;
  if (!accepts([&] { report = parse_report(decode_text(text)); })) return false;
  promise(parse_report(to_json(report)).verdict() == report.verdict(), "a report changed its verdict");
  promise(to_terminal(report).find('\x1b') == std::string::npos, "an escape code reached the terminal");
  for (const auto render : {to_html, to_junit, to_markdown})
    promise(!render(report).empty(), "a format is empty");
  return true;
}

}  // namespace fla_verify::testing
