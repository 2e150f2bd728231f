// Python holds one pickle at a time. A request is a few strings, each after its length in 8 bytes:
//
//   "path", a path                     opens that file; the answer is its list of contents, as a JSON string
//   "bytes", some blocks, and ""       the same for a member of an archive
//   "tensor", a place in that list     the answer is that tensor's elements, dense

#include <fmt/format.h>

#include <algorithm>

#include "reference/tensor/error.h"
#include "tools/cli/dumps.h"
#include "verify/execute/implementation.h"
#include "verify/execute/installation.h"
#include "verify/execute/process.h"
#include "verify/formats/files/json.h"
#include "verify/text/wording.h"

namespace fla_verify::cli {
namespace {

const std::string kOtherFormats = "or save the tensors as safetensors, or with numpy.savez(file, **tensors).";

InputError no_python(const std::string& cause) {
  return {fmt::format("pickles and torch.save files are read by Python, and '{}' could not do that.",
                      python_program()),
          cause + ".",
          "put a python3 with NumPy on the PATH, or name it in FLA_VERIFY_PYTHON; " + kOtherFormats};
}

struct Pickle {
  Source file;
  std::string contents;  // as Python first listed them
};

// Has Python open it, which fills in its contents or confirms them.
void open(Channel& python, Pickle& pickle) {
  constexpr uint64_t kBlock = 1 << 24;
  const Source& file = pickle.file;
  python.send(std::string(file.path().empty() ? "bytes" : "path"));
  for (uint64_t at = 0; file.path().empty() && at < file.size(); at += kBlock)
    python.send(file.text(at, std::min(kBlock, file.size() - at)));
  python.send(file.path().string());
  std::string text(python.receive<uint64_t>(), '\0');
  python.bytes(std::as_writable_bytes(std::span(text)));
  if (pickle.contents.empty()) pickle.contents = text;
  const std::string error =
      Json::parse(text).value("error", text == pickle.contents ? "" : "it changed while it was being read");
  if (error.empty()) return;
  throw InputError("the pickle cannot be read.", error + ".",
                   "save a dict of tensors again, and let that finish; " + kOtherFormats);
}

class Unpickler {
 public:
  // Opens the pickle, and then lets `ask` talk to Python. After any error the next call starts a fresh one.
  void with(const std::shared_ptr<Pickle>& pickle, const std::function<void(Channel&)>& ask) {
    std::unique_ptr<Process> python = std::move(python_);
    try {
      const bool is_open = python && open_ == pickle;
      if (!python) python = std::make_unique<Process>(Launch{python_script("_pickles")});
      Channel channel = python->channel();
      if (!is_open) open(channel, *(open_ = pickle));
      ask(channel);
      python_ = std::move(python);
    } catch (const Unavailable& error) {
      throw no_python(error.what());
    } catch (const ChannelBroken&) {
      const std::string end = "it " + python->describe_end();
      const std::vector<std::string> printed = split_lines(python->take_output());
      throw no_python(printed.empty() ? end : printed.back());
    }
  }

 private:
  std::unique_ptr<Process> python_;
  std::shared_ptr<Pickle> open_;
};

Dump list_pickle(const std::shared_ptr<Unpickler>& unpickler, const Source& file) {
  const auto pickle = std::make_shared<Pickle>(Pickle{file});
  unpickler->with(pickle, [](Channel&) {});
  const Json contents = Json::parse(pickle->contents);
  Dump dump = {.values = contents["values"], .notes = contents["notes"]};
  for (const auto& [place, entry] : contents["tensors"].items()) {
    const auto read = [unpickler, pickle, index = place](uint64_t, std::span<std::byte> all) {
      unpickler->with(pickle, [&](Channel& python) {
        python.send(std::string("tensor"), index);
        python.bytes(all);
      });
    };
    dump.tensors[entry[0]] =
        stored_tensor({standard_type(scalar_text(entry[1])), entry[2]}, {entry[3], read});
  }
  return dump;
}

}  // namespace

PickleReader pickle_reader() { return std::bind_front(list_pickle, std::make_shared<Unpickler>()); }

}  // namespace fla_verify::cli
