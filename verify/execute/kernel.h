// Code under test, as the process that holds it sees it: the steps of fla_plugin.h, and how they are served.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "fla_plugin.h"
#include "verify/execute/implementation.h"

namespace fla_verify {

// A call as a framework's user makes it, on the default stream and with results that it allocates itself.
struct NativeCall {
  std::function<void()> call;
  std::function<int64_t()> extra_bytes;
};

class Kernel {
 public:
  virtual ~Kernel() = default;

  virtual ImplementationInfo info() const = 0;  // without a device, it gets that of its buffers
  virtual bool on_gpu() const = 0;
  virtual bool has_backward() const = 0;

  // Precedes a call's steps. Its buffers stay mapped for as long as a copy of `memory` lives. Throws
  // InputError as Implementation::run does.
  virtual void begin(const Call& /*call*/, const std::shared_ptr<const void>& /*memory*/) {}

  virtual void choose_configurations(const std::string& /*autotune*/) {}  // for the call that has begun

  virtual int plan(const FlaCall& call, FlaPlan& plan) = 0;
  virtual int forward(const FlaCall& call) = 0;
  virtual int backward(const FlaCall& call) = 0;

  // After a call's last step, adds what fla_plugin.h has no way to say: how a refusal came about, and which
  // results are missing or were not recognised.
  virtual void annotate(Run& /*run*/) const {}

  // How many processes serve each call, all with a framework of their own on the GPU.
  virtual int processes() const { return 1; }

  // What to time in place of `forward` and `backward`, where those add copies of their own.
  virtual std::optional<NativeCall> native_call() { return std::nullopt; }
};

// Keeps the variants named `only`, or all if that is empty. Throws InputError if the plugin is malformed.
std::unique_ptr<Kernel> plugin_kernel(const FlaPlugin* plugin, const std::string& name,
                                      const std::string& only = "");

// The library stays loaded. Throws InputError.
const FlaPlugin* load_plugin(const std::filesystem::path& path);

// The kernel behind `cpu`, `oracle`, `cuda[:VARIANT]`, `mutant:KIND` or `PATH.so`. Throws InputError or
// Unavailable.
std::unique_ptr<Kernel> load_kernel(const std::string& name, const WorkerSettings& settings = {});

// Runs a kernel in this process, on guarded buffers. Nothing survives its crash, ends its hang or makes it
// forget. Throws Unavailable if it needs a GPU and there is none.
std::unique_ptr<Implementation> run_in_process(std::unique_ptr<Kernel> kernel,
                                               const WorkerSettings& settings = {});

using KernelLoader =
    std::function<std::unique_ptr<Kernel>(const std::string& name, const WorkerSettings& settings)>;

// Answers the verifier, whose socket is this process's standard input. When the verifier goes away, for
// whatever reason, this kills its whole process group. Throws InputError if no verifier started it.
[[noreturn]] void serve(const KernelLoader& load);

// Answers a verifier that this process started, until that closes the socket.
void serve_in_place(int socket, Implementation& implementation);

// Restarts the clock of the current request. Any thread may call it, while it knows that the time goes to
// compiling and not to a hang.
void report_progress();

}  // namespace fla_verify
