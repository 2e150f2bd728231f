#include <dlfcn.h>
#include <fmt/core.h>
#include <fmt/format.h>

#include <span>

#include "reference/core/serving.h"
#include "reference/tensor/error.h"
#include "verify/execute/kernel.h"
#include "verify/plugin/host_call.h"
#include "verify/text/lists.h"
#include "verify/text/split.h"

namespace fla_verify {
namespace {

constexpr const char* kSeeGuide = "see docs/plugin.md and the example plugin";

// The size of FlaPlugin in the first version of the header.
constexpr std::size_t kSmallestPlugin = offsetof(FlaPlugin, backward) + sizeof(void*);

void check_description(const FlaPlugin* plugin, const std::string& name) {
  const auto refuse = [&](const std::string& cause, const std::string& fix = kSeeGuide) {
    throw InputError(name + " is not a usable plugin", cause, fix);
  };
  if (plugin == nullptr) refuse("fla_plugin_entry() returned NULL");
  if (plugin->size < kSmallestPlugin) {
    refuse(fmt::format("FlaPlugin.size is {}", plugin->size), "set it to sizeof(FlaPlugin)");
  }
  if (plugin->version == 0 || plugin->version > FLA_PLUGIN_VERSION) {
    refuse(fmt::format("it declares version {} of the interface, and this release knows version {}",
                       plugin->version, FLA_PLUGIN_VERSION),
           "set FlaPlugin.version to FLA_PLUGIN_VERSION, or upgrade fla-verify");
  }
  if (plugin->device_type != kDLCPU && plugin->device_type != kDLCUDA) {
    refuse(fmt::format("FlaPlugin.device_type is {}", plugin->device_type),
           "set it to kDLCPU or kDLCUDA; for other devices, use `export` and `compare`");
  }
  if (plugin->plan == nullptr || plugin->forward == nullptr)
    refuse("FlaPlugin.plan or FlaPlugin.forward is NULL");
  if (plugin->variants == nullptr || plugin->variant_count == 0) refuse("it lists no variants");
  for (const FlaVariant& variant : std::span(plugin->variants, plugin->variant_count)) {
    if (variant.op == nullptr || variant.name == nullptr) refuse("a variant's op or name is NULL");
  }
}

std::vector<std::string> listed_features(const FlaPlugin& plugin) {
  const bool has_field = plugin.size >= offsetof(FlaPlugin, serving) + sizeof(void*);
  return has_field && plugin.serving != nullptr ? mapped(split(plugin.serving, ','), trimmed)
                                                : std::vector<std::string>();
}

// Variants for operators that this release does not know are left out: the plugin may be newer.
std::vector<Variant> select_variants(const FlaPlugin& plugin, const std::string& name,
                                     const std::string& only) {
  std::vector<std::string> known = mapped(operators(), &Operator::name), names;
  std::vector<Variant> selected;
  for (const FlaVariant& variant : std::span(plugin.variants, plugin.variant_count)) {
    if (!contains(known, variant.op)) continue;
    add_new(names, variant.name);
    if (only.empty() || only == variant.name)
      selected.push_back({variant.op, variant.name, {}, listed_features(plugin)});
  }
  if (names.empty()) {
    throw InputError(name + " serves no known operator",
                     fmt::format("its first variant is for '{}'", plugin.variants->op),
                     suggest(plugin.variants->op, known));
  }
  if (selected.empty()) {
    throw InputError(fmt::format("--impl {} names no kernel", name),
                     fmt::format("there is no variant '{}'", only), suggest(only, names));
  }
  return selected;
}

class PluginKernel : public Kernel {
 public:
  PluginKernel(const FlaPlugin& plugin, ImplementationInfo info) : plugin_(plugin), info_(std::move(info)) {}

  ImplementationInfo info() const override { return info_; }
  bool on_gpu() const override { return plugin_.device_type == kDLCUDA; }
  bool has_backward() const override { return plugin_.backward != nullptr; }

  // A plugin may ignore what it has never heard of, or take a narrow state for fp32.
  void begin(const Call& call, const std::shared_ptr<const void>& /*memory*/) override {
    const auto is_unlisted = [&](const std::string& name) {
      return !contains(info_.variants[0].serving, name);
    };
    unlisted_ = filtered(serving_features(call), is_unlisted);
  }

  int plan(const FlaCall& call, FlaPlan& plan) override {
    if (unlisted_.empty()) return plugin_.plan(&call, &plan);
    return reply_with(call, FLA_UNSUPPORTED, "FlaPlugin.serving does not list " + joined(unlisted_, ", "));
  }

  void annotate(Run& run) const override { run.declared |= !unlisted_.empty(); }

  int forward(const FlaCall& call) override { return plugin_.forward(&call); }
  int backward(const FlaCall& call) override { return plugin_.backward(&call); }

 private:
  const FlaPlugin& plugin_;
  ImplementationInfo info_;
  std::vector<std::string> unlisted_;  // of the current call's serving features
};

}  // namespace

std::unique_ptr<Kernel> plugin_kernel(const FlaPlugin* plugin, const std::string& name,
                                      const std::string& only) {
  check_description(plugin, name);
  return std::make_unique<PluginKernel>(*plugin,
                                        ImplementationInfo{.name = name,
                                                           .versions = plugin->name ? plugin->name : "",
                                                           .variants = select_variants(*plugin, name, only)});
}

const FlaPlugin* load_plugin(const std::filesystem::path& path) {
  std::error_code ignored;
  if (!std::filesystem::is_regular_file(path, ignored)) {
    throw InputError("cannot load the plugin " + path.string(), "there is no such file",
                     "give the path of a shared library that exports fla_plugin_entry()");
  }
  void* library = dlopen(std::filesystem::absolute(path).c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    throw InputError("cannot load the plugin " + path.string(), dlerror(),
                     "build it with -shared -fPIC, and put the libraries that it needs on LD_LIBRARY_PATH");
  }
  const auto entry = reinterpret_cast<const FlaPlugin* (*)()>(dlsym(library, "fla_plugin_entry"));
  if (entry == nullptr) {
    throw InputError(path.string() + " is not a plugin", "it does not export fla_plugin_entry()",
                     std::string("include fla_plugin.h and define that function; ") + kSeeGuide);
  }
  return entry();
}

}  // namespace fla_verify
