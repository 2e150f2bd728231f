// Anything that can be judged. Ours get no privileges.
#pragma once

#include <chrono>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "reference/core/call.h"
#include "verify/cases/layout.h"
#include "verify/execute/timing.h"

namespace fla_verify {

struct Variant {
  std::string op, name;
  std::vector<std::string> limits;   // what the kernel declares that it takes: "K=64,128", "T<=1"
  std::vector<std::string> serving;  // the serving inputs and options that it takes
};

struct ImplementationInfo {
  std::string name;               // as --impl takes it
  std::string device;             // "CPU", or the GPU's name
  std::string versions;           // of the driver, the framework, the library: whatever it knows
  std::vector<Variant> variants;  // for one operator, the one that users get comes first
  bool compiles_per_shape = false;
  bool allocates = false;  // its own memory, as a Python function does; a plugin asks for it
  bool autotunes = false;  // whether RunSettings::autotune may have an effect
  bool enlarges = false;   // whether it honours RunSettings::enlargement
  int64_t free_device_bytes = 0;
};

// What surrounds the tensors, and what outputs and workspace hold on entry. No result may depend on it.
enum class Fill { nan, huge, zero };

// The kernel's call has so many batch entries and head groups, of which the given ones are the first and the
// rest are copies: see verify/cases/distinct.h. 0 leaves an axis as it is.
struct Enlargement {
  int64_t batch = 0, groups = 0;

  bool empty() const { return batch == 0 && groups == 0; }
};

struct CopyPlace {
  int64_t batch = 0, group = 0;

  bool operator==(const CopyPlace&) const = default;
};

// For each result whose copies differ, one for each batch entry and head group that has copies; -1 if those
// agree.
using CopyPlaces = std::map<std::string, std::vector<CopyPlace>, std::less<>>;

struct RunSettings {
  std::string variant;  // empty means the first that can serve the call
  Layout layout = Layout::dense;
  Fill fill = Fill::nan;
  Enlargement enlargement;  // with the dense layout only
  std::string autotune;     // see verify/check/checker/configurations.h; empty leaves it to the kernel
};

// A write that had no business there.
struct MemoryFault {
  std::string tensor;   // or "workspace", "saved"
  std::string problem;  // "3 elements were written past its end"

  bool operator==(const MemoryFault&) const = default;
};

struct Run {
  enum class Outcome {
    ok,
    unsupported,  // declared so, before anything ran
    error,        // it reported an error, raised, or returned a wrong shape or type
    crash,        // a signal, an exit, or a sticky device error; the worker was restarted
    timeout,
    abandoned,  // the user would not wait; it says nothing of the kernel
    not_run,    // the verifier could not make the call, as for want of memory; nor does this
  };

  Outcome outcome = Outcome::ok;
  std::string variant;  // the one that ran
  std::string message;  // unless ok
  std::string printed;  // the end of what it wrote to stdout and stderr during this run

  std::vector<std::string> unwanted;  // of a refusal: arguments without which it may serve the call
  bool declared = false;              // of a refusal: it follows from the signature or a declaration
  bool unimplemented = false;         // of a refusal: a NotImplementedError, which does not ask for a skip

  Tensors results;                   // dense, in their stored types
  std::vector<std::string> omitted;  // results that it declares it does not give
  std::vector<std::string> missing;  // results that it did not give, without declaring so
  Precision precision = Precision::bf16;
  bool deterministic = true;
  std::vector<MemoryFault> memory_faults;
  std::string unused_results;  // a clause that names the floating results that were not recognised

  bool batch_invariant = false;                                   // it declares so
  std::vector<std::string> configurations, other_configurations;  // as in CaseReport
  double preparing_seconds = 0;                                   // that went to starting and compiling

  // Of an enlarged call, `results` are the originals. Unless every copy has the same bits, `furthest` is the
  // same with each original replaced by its least faithful copy.
  Tensors furthest;
  CopyPlaces furthest_places;
};

class Implementation {
 public:
  virtual ~Implementation() = default;

  virtual const ImplementationInfo& info() = 0;

  // Runs the forward and, for a backward call, the backward. Never throws for what the kernel does.
  // Throws InputError if it is unclear how the call's tensors are to be given to a Python function.
  virtual Run run(const Call& call, const RunSettings& settings) = 0;

  // Repeats the run that has just succeeded, on the same buffers, and times it.
  virtual Timing time_last_run() { return {.problem = "this implementation cannot be timed"}; }

  // Forgets every earlier call, where it can: the next one meets a fresh process.
  virtual void restart() = 0;
};

// The implementation exists but cannot run here, as `cuda` without a GPU. The command line exits with 3.
class Unavailable : public std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct WorkerSettings {
  std::chrono::duration<double> timeout{0};  // for one run; 0 picks one from the call's size
  int index = 0;                             // among the workers of one run: picks the GPU
  int threads = 0;                           // for CPU implementations; 0 means all cores
  std::string sanitizer;                     // a compute-sanitizer tool to run under: "memcheck"
  std::vector<std::string> operators;  // those asked for, if any: they tell what a Python function computes
  std::vector<std::string> declarations;  // KEY=VALUE, for a Python function: see docs/python.md
  bool timed = false;                     // whether it will be timed, and so must be tuned as users have it
  std::function<bool()> interrupted;      // once it holds, runs are abandoned, the one in hand too
  std::function<void(int index)> on_compiling;  // about once a second while it does, on the thread that waits
};

// Starts the implementation that an --impl value names, in a worker process. The empty name means `cuda`
// where a supported GPU is present, else `cpu`. Throws InputError or Unavailable.
std::unique_ptr<Implementation> open_implementation(const std::string& name,
                                                    const WorkerSettings& settings = {});

// The files that an --impl value may name: a plugin, a Python file, or a module in the working folder or on
// PYTHONPATH. Only those that exist.
std::vector<std::filesystem::path> implementation_files(const std::string& name);

// The forms that --impl takes.
struct ImplementationForm {
  std::string name, summary;
};
const std::vector<ImplementationForm>& implementation_forms();

// Every KIND of `mutant:KIND` in this build. Those that start with "cuda-" need a GPU.
std::vector<std::string> mutant_kinds();

}  // namespace fla_verify
