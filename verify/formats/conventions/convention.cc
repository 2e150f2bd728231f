#include "verify/formats/conventions/convention.h"

#include <fmt/format.h>

#include <algorithm>

#include "reference/tensor/error.h"
#include "verify/text/lists.h"
#include "verify/text/split.h"

namespace fla_verify {
namespace {

template <class Item>
const Item& find_named(const std::vector<Item>& items, std::string Item::* name, const std::string& wanted,
                       const std::string& cause) {
  if (const Item* found = find_in(items, wanted, name)) return *found;
  throw InputError(fmt::format("the convention names '{}'", wanted), cause,
                   suggest(wanted, mapped(items, name)));
}

const ConventionSetting& setting_of(std::string_view word) {
  return find_named(convention_settings(), &ConventionSetting::key,
                    std::string(word.substr(0, word.find('='))), "no setting has that name");
}

std::string canonical_value(const ConventionSetting& setting, const std::string& text) {
  if (!setting.numeric) {
    return find_named(setting.values, &ConventionSetting::Value::name, text,
                      setting.key + " has no such value")
        .name;
  }
  if (const double number = parse_number<double>(text).value_or(0); number > 0 && number < 1)
    return number_text(number);
  throw InputError(fmt::format("the convention has {}={}", setting.key, text),
                   setting.key + " takes a number above 0 and below 1",
                   fmt::format("write it as in {}={}", setting.key, setting.values.back().name));
}

}  // namespace

std::string number_text(double number) {
  std::string text = fmt::format("{}", number);
  if (const std::size_t at = text.find("e-0"); at != std::string::npos) text.erase(at + 2, 1);
  return text;
}

const std::vector<ConventionSetting>& convention_settings() {
  static const std::vector<ConventionSetting> all{
      {"state", {{"kv", "states are [N, heads, K, V]"}, {"vk", "states are [N, heads, V, K]"}}},
      {"head_first",
       {{"false", "tensors are [B, T, heads, dim]"}, {"true", "tensors are [B, heads, T, dim]"}}},
      {"heads",
       {{"grouped", "wide head h reads narrow head h / ratio"},
        {"tiled", "wide head h reads narrow head h mod H"}}},
      {"gate",
       {{"log", "the gate is the logarithm of the decay"}, {"linear", "the gate is the decay itself"}}},
      {"gate_sum",
       {{"none", "the gate is per token"},
        {"chunk", "the gate is summed from the start of each chunk"},
        {"sequence", "the gate is summed from the start of each sequence"}}},
      {"gate_base", {{"e", "the gate is a natural logarithm"}, {"2", "the gate is a logarithm to base 2"}}},
      {"scale",
       {{"argument", "the kernel takes a scale"},
        {"fixed", "the kernel always scales by K^-1/2"},
        {"folded", "the caller multiplies q by the scale"}}},
      {"norm",
       {{"sum", "the l2 norm is sqrt(sum(x^2) + norm_eps)"},
        {"mean", "the l2 norm is sqrt(K (mean(x^2) + norm_eps))"},
        {"floor", "the l2 norm is max(sqrt(sum(x^2)), norm_eps)"},
        {"outside", "the l2 norm is sqrt(sum(x^2)) + norm_eps"}}},
      {"norm_eps",
       {{"1e-6", "the l2 norm's epsilon is 1e-6"},
        {"1e-12", "the l2 norm's epsilon is 1e-12; any other number may be given"}},
       /*numeric=*/true},
      {"padding",
       {{"negative", "a negative slot index marks padding"},
        {"zero", "slot index 0 marks padding"},
        {"scratch", "a negative slot index marks padding, whose state may be stored in slot 0"}}},
      {"channels",
       {{"last", "a convolution's tensors are [B, T, D]"},
        {"first", "a convolution's tensors are [B, D, T]"}}},
      {"conv_state",
       {{"full", "a convolution's states are [N, D, W]"},
        {"short", "a convolution's states are [N, D, W - 1]"}}}};
  return all;
}

const std::vector<ConventionPreset>& convention_presets() {
  static const std::vector<ConventionPreset> all{
      {"fla", "", "flash-linear-attention bc3b101, chunk_gated_delta_rule"},
      {"fla-naive", "head_first=true",
       "flash-linear-attention bc3b101, delta_rule_recurrence and naive_parallel_based"},
      {"fla-kkt", "gate_sum=chunk,gate_base=2", "flash-linear-attention bc3b101, chunk_scaled_dot_kkt_fwd"},
      {"transformers", "scale=fixed", "transformers 5.27.1, torch_recurrent_gated_delta_rule"},
      {"vllm", "state=vk", "vLLM 0.36.0, chunk_gated_delta_rule"},
      {"vllm-decode", "state=vk,padding=zero", "vLLM 0.36.0, fused_sigmoid_gating_delta_rule_update"},
      {"vllm-speculative", "state=vk,padding=zero", "vLLM 0.36.0, the same with num_accepted_tokens"},
      {"vllm-kkt", "gate_sum=chunk", "vLLM 0.36.0, chunk_scaled_dot_kkt_fwd"},
      {"vllm-conv1d", "channels=first,conv_state=short,padding=zero",
       "vLLM 0.36.0, causal_conv1d_fn and causal_conv1d_update"},
      {"sglang", "state=vk", "SGLang 1.0.1, chunk_gated_delta_rule"},
      {"sglang-decode", "state=vk", "SGLang 1.0.1, fused_sigmoid_gating_delta_rule_update"},
      {"sglang-speculative", "state=vk", "SGLang 1.0.1, the same with intermediate_states_buffer"},
      {"flashinfer", "state=vk,gate=linear", "FlashInfer 0.7.2, gdn_prefill.chunk_gated_delta_rule"},
      {"flashinfer-decode", "state=vk,gate=linear,padding=scratch",
       "FlashInfer 0.7.2, gdn_decode.gated_delta_rule_decode_pretranspose"},
      {"flashinfer-speculative", "state=vk,gate=linear,padding=scratch",
       "FlashInfer 0.7.2, the same with several tokens, and gated_delta_rule_mtp"},
      {"ggml", "state=vk,heads=tiled,scale=fixed", "ggml d99724f, gated_delta_net.cu"},
      {"mlx", "state=vk,gate=linear,scale=folded", "mlx-lm 0.32.2, gated_delta_kernel"},
      {"causal-conv1d", "channels=first,conv_state=short", "causal-conv1d 17f4f2f, causal_conv1d_fn"},
      {"sglang-conv1d", "channels=first,conv_state=short",
       "SGLang 1.0.1, causal_conv1d_fn and causal_conv1d_update"}};
  return all;
}

Convention Convention::parse(std::string_view text) {
  std::vector<std::string> words;
  for (const std::string& word : words_of(text)) append(words, split(word, ','));
  std::erase(words, "");

  Convention convention;
  for (const std::string& word : words) {
    if (word.find('=') != std::string::npos) {
      convention.set(word);
    } else if (&word == &words.front()) {
      convention.preset_ = &find_named(convention_presets(), &ConventionPreset::name, word,
                                       "no preset has that name, and settings are written KEY=VALUE");
      for (const std::string& setting : split(convention.preset_->settings, ',')) convention.set(setting);
    } else {
      throw InputError(fmt::format("the convention has '{}' after '{}'", word, words.front()),
                       "it takes at most one preset, and that comes first",
                       "write it as in --convention mlx,scale=argument");
    }
  }
  if (convention.contradictory()) {
    throw InputError(fmt::format("the convention is {}", convention.text()),
                     "a linear gate is no logarithm, so it has neither a base nor a sum",
                     "use gate=log, or leave gate_sum and gate_base out");
  }
  return convention;
}

void Convention::set(std::string_view word) {
  const ConventionSetting& setting = setting_of(word);
  const std::string value = canonical_value(setting, std::string(word.substr(setting.key.size() + 1)));
  std::erase_if(settings_, [&](const std::string& other) { return &setting_of(other) == &setting; });
  if (value != setting.values.front().name) settings_.push_back(setting.key + "=" + value);
  std::ranges::sort(settings_, {}, [](const std::string& other) { return &setting_of(other); });
}

bool Convention::contradictory() const {
  return has("gate=linear") && (has("gate_sum=chunk") || has("gate_sum=sequence") || has("gate_base=2"));
}

bool Convention::has(std::string_view setting) const { return contains(settings_, setting); }

std::string Convention::value(std::string_view key) const {
  const ConventionSetting& setting = setting_of(key);
  const auto* found = find_in(settings_, &setting, [](const auto& word) { return &setting_of(word); });
  return found == nullptr ? setting.values.front().name : found->substr(key.size() + 1);
}

Convention Convention::with(std::string_view setting) const {
  Convention other = *this;
  other.preset_ = nullptr;
  other.set(setting);
  return other;
}

std::string Convention::text() const {
  return standard() ? convention_presets().front().name : joined(settings_, ",");
}

std::string Convention::description() const {
  if (preset_ == nullptr) return text();
  const std::string settings = standard() ? "" : text() + "; ";
  return fmt::format("{}{} ({}as in {})", preset_->name, *this == parse(preset_->name) ? "" : ", changed",
                     settings, preset_->source);
}

std::vector<Convention> Convention::neighbours() const {
  std::vector<Convention> all;
  for (const ConventionSetting& setting : convention_settings()) {
    for (const ConventionSetting::Value& value : setting.values) {
      const Convention other = with(setting.key + "=" + value.name);
      if (other != *this && !other.contradictory()) all.push_back(other);
    }
  }
  return all;
}

}  // namespace fla_verify
