#include "verify/check/models.h"

#include <fmt/format.h>

#include <algorithm>

#include "reference/tensor/error.h"
#include "verify/cases/keys.h"
#include "verify/formats/conventions/window.h"
#include "verify/text/lists.h"
#include "verify/text/split.h"

namespace fla_verify {
namespace {

// The oracle's time follows tokens times heads. Two whole chunks and a part are always allowed.
constexpr int64_t kTokensTimesHeads = 4200, kShortestCap = 130;

const Model& find_model(const std::string& name) {
  std::vector<std::string> names;
  for (const Model& model : models()) {
    if (contains(model.names, name)) return model;
    append(names, model.names);
  }
  throw InputError(fmt::format("the model is '{}'", name), "no model has that name", suggest(name, names));
}

int64_t parse_ways(std::string_view text, const Model& model) {
  if (const auto ways = parse_number<int64_t>(text); ways > 0 && model.heads % *ways == 0) return *ways;
  throw InputError(fmt::format("the model is split '{}' ways", text),
                   fmt::format("tensor parallelism divides its {} key heads evenly", model.heads),
                   fmt::format("write it as in {}/2", model.names.front()));
}

// The shapes, and then the options, of the layers around the recurrence, which have channels and no heads.
// The convolution takes q, k and v side by side, and the norm takes one head's output.
std::pair<std::string, std::string> layer_keys(const Model& model, int64_t ways, const Operator& op) {
  const int64_t channels = (2 * model.heads * model.key_size + model.wide_heads * model.value_size) / ways;
  if (is_convolution(op)) return {fmt::format("D={} W=4", channels), "activation=silu"};
  return {fmt::format("D={}", model.value_size), model.norm_options};
}

}  // namespace

std::string Model::keys(int64_t ways) const {
  return fmt::format("H={} HV={} K={} V={} {} {}", heads / ways, wide_heads / ways, key_size, value_size,
                     regimes, options);
}

const std::vector<Model>& models() {
  const std::string gdn = "gated_delta_rule", norms = "use_q_l2norm=true use_k_l2norm=true";
  const std::string bounded = norms + " with=A_log,dt_bias lower_bound=-5";
  const std::string doubled = norms + " beta_is_logit=true allow_neg_eigval=true";
  const std::string sigmoid = "activation=sigmoid";
  static const std::vector<Model> all{
      {{"qwen3-next-80b", "qwen3-next"}, gdn, 16, 32, 128, 128, "gate=qwen", norms},
      {{"qwen3.5-0.8b", "qwen3.5-2b"}, gdn, 16, 16, 128, 128, "gate=qwen", norms},
      {{"qwen3.5-4b", "qwen3.5-9b", "qwen3.5-35b", "qwen3.6-35b"}, gdn, 16, 32, 128, 128, "gate=qwen", norms},
      {{"qwen3.5-27b", "qwen3.6-27b"}, gdn, 16, 48, 128, 128, "gate=qwen", norms},
      {{"qwen3.5-122b", "qwen3.5-397b"}, gdn, 16, 64, 128, 128, "gate=qwen", norms},
      {{"olmo-hybrid"}, gdn, 30, 30, 96, 192, "gate=mamba beta=wide", doubled},
      {{"kimi-linear-48b", "kimi-linear"}, "kda", 32, 32, 128, 128, "gate=mamba", norms, sigmoid},
      {{"kimi-k3"}, "kda", 96, 96, 128, 128, "gate=mamba", bounded, sigmoid},
      {{"glm-5.3-flash"}, "kda", 64, 64, 128, 128, "gate=mamba", bounded, sigmoid},
      {{"ling-3.0-flash"}, "kda", 32, 32, 128, 128, "gate=mamba", bounded, sigmoid}};
  return all;
}

void use_model(std::string_view text, RunPlan& plan) {
  const size_t slash = text.find('/');
  const Model& model = find_model(lowered(text.substr(0, slash)));
  const int64_t ways = slash == std::string_view::npos ? 1 : parse_ways(text.substr(slash + 1), model);
  if (plan.operators.empty()) plan.operators.push_back(&find_operator(model.op));

  std::string keys = model.keys(ways), usual = model.regimes + " " + model.options;
  const auto layers =
      filtered(plan.operators, [](const Operator* op) { return op->has_axis("D") && !op->has_axis("H"); });
  if (layers.size() > 1) {
    throw InputError(fmt::format("--model is given for both {} and {}.", layers[0]->name, layers[1]->name),
                     "each has its own number of channels D, and a run fixes only one.",
                     "check them one at a time.");
  }
  for (const Operator* layer : layers) {
    const auto [shapes, options] = layer_keys(model, ways, *layer);
    keys += fmt::format(" {} {}", shapes, options);
    usual += " " + options;
  }

  for (const std::string& word : words_of(keys)) {
    const std::vector<std::string> pair = split(word, '=');
    const auto has_key = [&](const Operator* op) { return find_key(*op, pair[0]) != nullptr; };
    if (plan.space.fixes(pair[0]) || std::ranges::none_of(plan.operators, has_key)) continue;
    // Training moves gates far from where they start, and a steep one hides every fault of the carried state.
    const bool is_shape = !contains(words_of(usual), word);
    (is_shape ? plan.space.fixed : plan.space.usual).emplace_back(pair[0], pair[1]);
  }
  plan.space.model = text;
  plan.space.longest = std::max(kShortestCap, kTokensTimesHeads * ways / model.wide_heads);
}

}  // namespace fla_verify
