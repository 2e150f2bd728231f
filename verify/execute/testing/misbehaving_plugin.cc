// A plugin for the worker's tests. Each variant computes the oracle, and misbehaves as its name says on
// calls of more than four tokens.

#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <string>
#include <vector>

#include "verify/execute/reference_plugins.h"
#include "verify/plugin/host_call.h"
#include "verify/plugin/strided.h"

namespace fla_verify {
namespace {

constexpr std::size_t kWorkspaceBytes = 100, kSavedBytes = 8;

float* elements(const FlaCall* call, const char* name) {
  return static_cast<float*>(fla_tensor(call, name)->data);
}

int64_t extent(const FlaCall* call, const char* name) {
  const DLTensor* t = fla_tensor(call, name);
  return strided_extent({t->shape, t->shape + t->ndim}, {t->strides, t->strides + t->ndim});
}

unsigned char* workspace(const FlaCall* call) { return static_cast<unsigned char*>(call->workspace); }

void hang_with_a_child(const FlaCall* /*call*/) {
  if (const pid_t child = fork(); child != 0) std::printf("%d %d\n", getpid(), child);
  while (true) pause();
}

void spin(const FlaCall* /*call*/) {
  const volatile bool forever = true;
  while (forever) continue;
}

void read_with_32_bit_offset(const FlaCall* call) {
  const DLTensor* q = fla_tensor(call, "q");
  elements(call, "o")[0] = elements(call, "q")[static_cast<int32_t>((q->shape[1] - 1) * q->strides[1])];
}

using Misdeed = void (*)(const FlaCall*);

const std::map<std::string, Misdeed> kAfterForward = {
    {"honest", [](const FlaCall*) {}},
    {"refuse", [](const FlaCall*) {}},
    {"omit", [](const FlaCall*) {}},
    {"error", [](const FlaCall*) {}},
    {"change-output", [](const FlaCall*) {}},
    {"segfault", [](const FlaCall*) { std::puts("last words"), std::raise(SIGSEGV); }},
    {"exit", [](const FlaCall*) { std::exit(7); }},
    {"throw", [](const FlaCall*) { throw std::runtime_error("out of ideas"); }},
    {"sleep", hang_with_a_child},
    {"spin", spin},
    {"print", [](const FlaCall*) { std::printf("%200000s\n", "out"), std::fputs("err\n", stderr); }},
    {"identify", [](const FlaCall* call) { std::printf("%d %p\n", getpid(), fla_tensor(call, "q")->data); }},
    {"overwrite", [](const FlaCall* call) { std::fill_n(elements(call, "o") + extent(call, "o"), 3, 1.0F); }},
    {"underwrite", [](const FlaCall* call) { elements(call, "o")[-1] = 1; }},
    {"write-gap", [](const FlaCall* call) { elements(call, "o")[fla_tensor(call, "o")->shape[3]] = 1; }},
    {"change-input", [](const FlaCall* call) { elements(call, "k")[2] += 1; }},
    {"overrun-workspace", [](const FlaCall* call) { workspace(call)[kWorkspaceBytes] = 1; }},
    {"overread",
     [](const FlaCall* call) { elements(call, "o")[0] = elements(call, "q")[extent(call, "q")]; }},
    {"wrap", read_with_32_bit_offset},
    {"keep-workspace",
     [](const FlaCall* call) { workspace(call)[0] = *static_cast<unsigned char*>(call->saved) = 5; }},
};

bool provoked(const FlaCall* call, std::string_view variant) {
  return variant == call->variant && fla_tensor(call, "q")->shape[1] > 4;
}

int plan(const FlaCall* call, FlaPlan* plan) {
  if (provoked(call, "refuse")) return reply_with(*call, FLA_UNSUPPORTED, "T is above 4");
  plan->precision = FLA_PRECISION_TF32;
  plan->forward_workspace_bytes = plan->backward_workspace_bytes = kWorkspaceBytes;
  plan->saved_bytes = kSavedBytes;
  if (provoked(call, "omit")) plan->omitted = "dbeta, dk,nonsense";
  return FLA_OK;
}

int forward(const FlaCall* call) {
  if (provoked(call, "error")) return reply_with(*call, FLA_ERROR, "the launch failed");
  const int status = oracle_plugin()->forward(call);
  if (provoked(call, call->variant)) kAfterForward.at(call->variant)(call);
  return status;
}

int backward(const FlaCall* call) {
  if (provoked(call, "keep-workspace"))
    std::printf("%d %d\n", workspace(call)[0], *static_cast<char*>(call->saved));
  if (provoked(call, "change-output")) elements(call, "o")[0] += 1;
  return oracle_plugin()->backward(call);
}

std::vector<FlaVariant> list_variants() {
  std::vector<FlaVariant> variants;
  variants.reserve(kAfterForward.size());
  for (const auto& entry : kAfterForward) variants.push_back({"gated_delta_rule", entry.first.c_str()});
  return variants;
}

}  // namespace
}  // namespace fla_verify

const FlaPlugin* fla_plugin_entry() {
  static const std::vector<FlaVariant> variants = fla_verify::list_variants();
  static const FlaPlugin plugin = {
      sizeof(FlaPlugin), FLA_PLUGIN_VERSION,  "misbehaving",       kDLCPU, variants.data(), variants.size(),
      fla_verify::plan,  fla_verify::forward, fla_verify::backward};
  return &plugin;
}
