// What an --impl value means.

#include "verify/execute/implementation.h"

#include <dlfcn.h>
#include <fmt/core.h>
#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>

#include "reference/tensor/error.h"
#include "verify/execute/device/gpu.h"
#include "verify/execute/installation.h"
#include "verify/execute/kernel.h"
#include "verify/execute/protocol.h"
#include "verify/execute/reference_plugins.h"
#include "verify/execute/worker.h"
#include "verify/text/lists.h"
#include "verify/text/split.h"

namespace fla_verify {
namespace {

#ifdef __SANITIZE_ADDRESS__
constexpr double kBuildSlowness = 20;
#else
constexpr double kBuildSlowness = 1;
#endif

namespace fs = std::filesystem;

// "cuda:chunk" is {"cuda", "chunk"}.
std::pair<std::string, std::string> split_variant(const std::string& name) {
  const std::size_t colon = name.rfind(':');
  if (colon == std::string::npos || name.find('/', colon) != std::string::npos) return {name, ""};
  return {name.substr(0, colon), name.substr(colon + 1)};
}

bool is_library(const std::string& path) {
  return path.ends_with(".so") || fs::path(path).filename().string().find(".so.") != std::string::npos;
}

bool is_python(const std::string& name) {
  const auto [base, variant] = split_variant(name);
  return base == "fla" || base.ends_with(".py") ||
         (!variant.empty() && base != "cuda" && base != "mutant" && !is_library(base));
}

const FlaPlugin* load_cuda_library(const std::string& name, std::string_view file, int index) {
  constexpr int kOldestSupported = 80;
  try {
    const Gpu gpu(index);
    if (const int found = gpu.compute_capability(); found < kOldestSupported) {
      throw DeviceError(
          fmt::format("{} has compute capability {}.{}, below 8.0", gpu.name(), found / 10, found % 10));
    }
  } catch (const DeviceError& error) {
    throw Unavailable(fmt::format("{} needs a GPU, but {}; --impl cpu needs none", name, error.what()));
  }
  if (!fs::exists(installed_library(file))) {
    throw Unavailable(
        fmt::format("{} is not in this build: {} is missing; rebuild with the CUDA toolkit installed", name,
                    installed_library(file).string()));
  }
  const FlaPlugin* plugin = load_plugin(installed_library(file));
  void* library = dlopen(installed_library(file).c_str(), RTLD_NOW | RTLD_NOLOAD);
  const auto find_obstacle = reinterpret_cast<const char* (*)()>(dlsym(library, "fla_gpu_obstacle"));
  if (const char* obstacle = find_obstacle == nullptr ? nullptr : find_obstacle())
    throw UnfitGpu(fmt::format("{} cannot run on this GPU; --impl cpu needs none. {}", name, obstacle));
  return plugin;
}

constexpr std::string_view kServingMutantLibrary = "libfla_verify_serving_mutants.so";

std::vector<std::string> kinds_in(std::string_view file) {
  std::vector<std::string> kinds;
  if (!fs::exists(installed_library(file))) return kinds;
  const FlaPlugin* plugin = load_plugin(installed_library(file));
  for (const FlaVariant& variant : std::span(plugin->variants, plugin->variant_count))
    add_new(kinds, variant.name);
  return kinds;
}

const FlaPlugin* load_mutants(const std::string& name, const std::string& kind, int index) {
  const std::vector<std::string> kinds = mutant_kinds();
  const bool listed = contains(kinds, kind);
  if (kind.starts_with("cuda-") && (listed || !fs::exists(installed_library(kCudaMutantLibrary)))) {
    return load_cuda_library(name, kCudaMutantLibrary, index);
  }
  if (kinds.empty())
    throw Unavailable(installed_library(kMutantLibrary).string() + " is missing; build it first");
  if (!listed) {
    throw InputError(fmt::format("--impl {} names no mutant", name),
                     fmt::format("there is no kind '{}'", kind), suggest(kind, kinds));
  }
  const bool serving = contains(kinds_in(kServingMutantLibrary), kind);
  return load_plugin(installed_library(serving ? kServingMutantLibrary : kMutantLibrary));
}

}  // namespace

std::unique_ptr<Kernel> load_kernel(const std::string& name, const WorkerSettings& settings) {
  const auto [base, variant] = split_variant(name);
  if (name == "cpu") return plugin_kernel(cpu_plugin(), name);
  if (name == "oracle") return plugin_kernel(oracle_plugin(), name);
  if (base == "cuda")
    return plugin_kernel(load_cuda_library(name, kKernelLibrary, settings.index), name, variant);
  if (base == "mutant") return plugin_kernel(load_mutants(name, variant, settings.index), name, variant);
  if (is_library(base)) return plugin_kernel(load_plugin(base), name, variant);

  throw InputError(fmt::format("--impl {} names no implementation", name),
                   "it is not a built-in name, a shared library or a Python function",
                   suggest(name, mapped(implementation_forms(), &ImplementationForm::name)));
}

std::unique_ptr<Implementation> open_implementation(const std::string& name, const WorkerSettings& settings) {
  if (name.empty()) {
    try {
      std::unique_ptr<Implementation> cuda = open_implementation("cuda", settings);
      const auto has = [&](const std::string& op) {
        return contains(cuda->info().variants, op, &Variant::op);
      };
      if (settings.operators.empty() || std::ranges::any_of(settings.operators, has)) return cuda;
      throw Unavailable("cuda has no kernel for " + joined(settings.operators, ", "));
    } catch (const UnfitGpu&) {
      throw;  // a pass of `cpu` must not stand in for that of the kernels
    } catch (const Unavailable&) {
      if (!settings.sanitizer.empty()) throw;
      return open_implementation("cpu", settings);
    }
  }
  if (name == "caller" && std::getenv("FLA_VERIFY_CALLER") != nullptr) return connect_to_caller(settings);
  const bool python = is_python(name);
  // A preset declares itself, in case the kernel is an engine's Python function.
  if (!python && !settings.declarations.empty() && !settings.declarations.front().starts_with("preset=")) {
    throw InputError(fmt::format("'{}' cannot be declared for {}.", settings.declarations.front(), name),
                     "declarations and names are for Python functions, and a plugin's plan speaks for it.",
                     "leave it out; --limit and --precision apply to any implementation.");
  }
  Launch launch = {python ? python_worker() : std::vector<std::string>{installed_program(), "worker"}};
  if (settings.threads > 0) launch.environment["OMP_NUM_THREADS"] = std::to_string(settings.threads);
  if (!settings.sanitizer.empty()) {
    const std::vector<std::string> prefix =
        split("compute-sanitizer --tool " + settings.sanitizer +
                  " --report-api-errors no --show-backtrace device --print-limit 3 --launch-timeout 0",
              ' ');
    launch.command.insert(launch.command.begin(), prefix.begin(), prefix.end());
  }
  const double slowness = kBuildSlowness * (python ? 10 : 1) * (settings.sanitizer.empty() ? 1 : 20);
  std::unique_ptr<Implementation> worker = start_worker(std::move(launch), name, settings, slowness);
  if (!settings.sanitizer.empty() && worker->info().device == "CPU") {
    throw InputError(fmt::format("cannot sanitize {}", name),
                     "it runs on the CPU, where compute-sanitizer sees nothing", "leave out --sanitize");
  }
  return worker;
}

std::vector<fs::path> implementation_files(const std::string& name) {
  std::string base = split_variant(name).first;
  std::vector<fs::path> files;
  if (is_library(base) || base.ends_with(".py")) {
    files.emplace_back(base);
  } else if (is_python(name)) {
    std::ranges::replace(base, '.', '/');
    const char* search = std::getenv("PYTHONPATH");
    for (const fs::path folder : split(fmt::format(".:{}", search != nullptr ? search : ""), ':'))
      files.insert(files.end(), {folder / (base + ".py"), folder / base / "__init__.py"});
  }
  std::error_code ignored;
  std::erase_if(files, [&](const fs::path& file) { return !fs::is_regular_file(file, ignored); });
  return files;
}

const std::vector<ImplementationForm>& implementation_forms() {
  static const std::vector<ImplementationForm> forms = {
      {"cuda", "our CUDA kernels, each that can serve the case; the default where a GPU can run them"},
      {"cuda:VARIANT", "one of them, such as cuda:chunk or cuda:recurrent"},
      {"cpu", "the chunked algorithm with real rounding; the default elsewhere"},
      {"oracle", "the definition in float64"},
      {"mutant:KIND", "an implementation with one planted fault"},
      {"PATH.so", "a plugin built against fla_plugin.h; PATH.so:VARIANT picks one of its kernels"},
      {"MODULE:FUNCTION", "a PyTorch, JAX or NumPy function in an importable module"},
      {"FILE.py:FUNCTION", "the same in a file"},
      {"fla", "the installed flash-linear-attention; fla:VARIANT picks one form, such as fla:chunk"},
  };
  return forms;
}

std::vector<std::string> mutant_kinds() {
  std::vector<std::string> kinds;
  for (const std::string_view file : {kMutantLibrary, kServingMutantLibrary, kCudaMutantLibrary})
    append(kinds, kinds_in(file));
  return kinds;
}

}  // namespace fla_verify
