// Python holds one pickle at a time. A request is two strings, each after its length in 8 bytes:
//
//   "path" and a path, or "bytes" and a file     opens it; the answer is its list of contents, as a JSON
//   string "tensor" and a place in that list            the answer is that tensor's elements, dense
#include <fmt/format.h>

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

class Unpickler : public std::enable_shared_from_this<Unpickler> {
 public:
  Dump list(const Source& source) {
    const auto file = std::make_shared<const Source>(source);
    const Json contents = open(file);
    Dump dump = {.values = contents["values"], .notes = contents["notes"]};
    for (const auto& [place, entry] : contents["tensors"].items()) {
      const auto read = [self = shared_from_this(), file, index = place](uint64_t, std::span<std::byte> all) {
        if (self->open_ != file) self->open(file);
        self->ask("tensor", index, [&](Channel& in) { in.bytes(all); });
      };
      dump.tensors[entry[0]] =
          stored_tensor({standard_type(scalar_text(entry[1])), entry[2]}, {entry[3], read});
    }
    return dump;
  }

 private:
  Json open(const std::shared_ptr<const Source>& file) {
    const bool on_disk = !file->path().empty();
    std::string text;
    ask(on_disk ? "path" : "bytes", on_disk ? file->path().string() : file->text(0, file->size()),
        [&](Channel& in) {
          text.resize(in.receive<uint64_t>());
          in.bytes(std::as_writable_bytes(std::span(text)));
        });
    open_ = file;
    Json contents = Json::parse(text);
    if (!contents.contains("error")) return contents;
    open_ = nullptr;
    throw InputError("the pickle cannot be read.", scalar_text(contents["error"]) + ".",
                     "save a dict of tensors again, and let that finish; " + kOtherFormats);
  }

  void ask(std::string request, std::string argument, const std::function<void(Channel&)>& receive) try {
    if (!python_) python_.emplace(Launch{python_script("_pickles")});
    Channel channel = python_->channel();
    channel.send(std::move(request), std::move(argument));
    receive(channel);
  } catch (const Unavailable& error) {
    throw no_python(error.what());
  } catch (const ChannelBroken&) {
    const std::string end = "it " + python_->describe_end();
    const std::vector<std::string> printed = split_lines(python_->take_output());
    throw no_python(printed.empty() ? end : printed.back());
  }

  std::optional<Process> python_;
  std::shared_ptr<const Source> open_;
};

}  // namespace

PickleReader pickle_reader() {
  return [unpickler = std::make_shared<Unpickler>()](const Source& file) { return unpickler->list(file); };
}

}  // namespace fla_verify::cli
