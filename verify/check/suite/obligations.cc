#include "verify/check/suite/obligations.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <numeric>

#include "reference/tensor/error.h"
#include "verify/cases/edits.h"
#include "verify/cases/keys.h"
#include "verify/cases/serving.h"
#include "verify/check/suite/serving.h"
#include "verify/formats/files/names.h"
#include "verify/text/lists.h"
#include "verify/text/split.h"

namespace fla_verify {
namespace {

using enum Obligation::Rank;

// A row without an example shares the one above.
struct ObligationRow {
  std::string_view example, what, shows;
  Obligation::Rank rank = further;
};

// `export` numbers its files in this order, so new rows go to the end of kLaterRows.
constexpr ObligationRow kFirstRows[] = {
    // Lengths around the chunk edges, with a decay weak enough for the carried state to show.
    {"T=128 H=2", "sequences of more than one token", "T>1", essential},
    {"", "sequences of more than 64 tokens", "T>1 T>64", essential},
    {"", "more than one head", "H>1", essential},
    {"", "gradients", "with=gradients", essential},
    {"", "gradients over more than 64 tokens", "T>1 T>64 with=gradients", essential},
    {"", "bf16", "dtype=bf16", core},
    {"", "calls without cu_seqlens", "without=cu_seqlens"},
    {"T=1 B=3 H=2", "sequences of one token", "T=1"},
    {"", "several sequences in one call", "N>1", core},
    {"", "B > 1", "N>1 B>1"},
    {"T=2 H=1 dtype=fp16", "fp16", "dtype=fp16", core},
    {"T=63 H=1 gate=weak", "sequences that end inside a chunk", "T>1 T%16!=0", core},
    {"T=65 B=2 H=1 gate=weak dtype=fp16", "a weak gate over several chunks", "T>1 T>64 gate=weak,none", core},
    {"T=200 H=1 gate=weak dtype=fp32", "fp32", "dtype=fp32", core},
    {"T=600 H=2 K=64 V=32 gate=weak", "sequences of more than 512 tokens", "T>1 T>64 T>512", core},
    // Grouped heads, and sizes that are unequal, small, odd or large.
    {"T=70 H=2 group=3 K=32 V=64 gate=mixed", "grouped heads", "H>1 group>1", core},
    {"", "K ≠ V", "K!=V", core},
    {"", "K < V", "K!=V K<V"},
    {"T=75 H=2 K=48 V=100 dtype=fp16", "head sizes that are no multiple of 16", "V%16!=0"},
    {"T=33 H=2 group=2 K=13 V=7 dtype=fp32", "odd head sizes", "V%16!=0 K%2!=0"},
    {"T=70 H=1 K=128 V=128", "V ≥ 128", "V>=128"},
    {"", "V ≥ 128 in bf16", "V>=128 dtype=bf16"},
    {"T=66 H=1 K=256 V=256", "head sizes above 128", "V>=128 V>128"},
    {"T=80 H=1 K=16 V=130 dtype=fp16", "V ≥ 128 in fp16", "V>=128 dtype=fp16"},
    // Packing.
    {"lengths=70,1,59,130 H=2 gate=weak", "packed sequences", "with=cu_seqlens", core},
    {"lengths=0,40,0,0,90,0 H=1 group=2 index_dtype=int64", "empty sequences",
     "with=cu_seqlens,empty_sequences"},
    {"", "int64 offsets", "with=cu_seqlens index_dtype=int64"},
    {"lengths=20,67 T=100 H=1 dtype=fp16", "tokens past the last offset", "with=cu_seqlens,padding"},
    // Gates.
    {"T=130 H=1 gate=none dtype=fp16", "gates of 0", "gate=none"},
    {"T=192 H=2 gate=half_zero"},
    {"T=50 H=1 gate=fast"},
    {"T=140 H=4 K=32 V=32 gate=edge"},
    {"T=150 H=1 gate=steep", "steep gates", "gate=steep,edge,spiky"},
    {"T=150 H=1 gate=spiky dtype=fp16 gate_dtype=dtype", "gates in the main type", "gate_dtype=dtype"},
    {"T=130 H=1 gate=fast cotangent=fading dtype=fp32"},
    {"T=64 H=1 cotangent=fading dtype=fp32 output_final_state=false"},
    {"T=130 H=2 gate=huge", "gates down to -inf", "gate=huge"},
    // Aligned keys, and steps at the ends of their range.
    {"T=100 H=1 gate=weak keys=runs beta=near_one dtype=fp16", "aligned keys", "keys=runs,repeated,parallel"},
    {"T=100 H=1 gate=weak keys=repeated beta=near_one dtype=fp32"},
    {"T=100 H=1 keys=parallel beta=wide dtype=fp16", "beta above 1", "beta=wide,edges,near_two"},
    {"T=100 H=1 beta=edges cotangent=sparse"},
    // Magnitudes and types.
    {"T=90 H=1 beta_dtype=fp32 dtype=fp16 values=heavy", "beta in fp32", "beta_dtype=fp32"},
    {"T=90 H=1 beta_dtype=fp32 q_dtype=fp32 w_dtype=fp16 unread=noise"},
    {"T=300 H=1 V=32 dtype=fp16 values=large state=large", "large values", "values=large,heavy"},
    {"T=40 H=1 values=integers keys=basis gate=none beta=edges"},
    // Layouts and scale.
    {"T=70 B=2 H=2 layout=head_first", "strided tensors", "layout!=dense,offset"},
    {"", "layout=head_first", "layout!=dense,offset layout=head_first"},
    {"T=70 B=2 H=1 group=2 layout=fused", "layout=fused", "layout!=dense,offset layout=fused"},
    {"T=70 H=2 K=20 V=36 layout=padded", "layout=padded", "layout!=dense,offset layout=padded"},
    {"T=70 H=2 layout=offset dtype=fp16", "unaligned tensors", "layout=offset"},
    {"T=70 H=2 layout=broadcast cotangent=ones", "layout=broadcast",
     "layout!=dense,offset layout=broadcast with=gradients"},
    {"lengths=3,100,30 H=1 K=32 V=32 layout=far", "layout=far", "layout!=dense,offset layout=far"},
    {"T=1 H=1 K=16 V=16 copies=65600", "over 65,535 sequences × heads", "copies>1"},
};

constexpr ObligationRow kLaterRows[] = {
    {"T=40 H=1 K=32 V=128 dtype=fp32", "V ≥ 128 in fp32", "V>=128 dtype=fp32"},
    // Under a fast gate its gradient is small beside the terms that cancel in it.
    {"T=256 H=2 K=32 V=32 gate=fast", "a fast gate in bf16", "gate=fast dtype=bf16"},
    {"T=256 H=4 K=32 V=32 gate=steep with=A_log,dt_bias dt_softplus=true", "a fast raw gate in bf16",
     "with=A_log gate=steep dtype=bf16"},
    {"T=256 H=4 K=32 V=32 with=A_log"},
    // A few channels far larger than the rest, and sums that cancel from one chunk to the next.
    {"T=100 H=2 values=outliers", "outlier channels", "values=outliers"},
    {"T=200 H=1 values=opposed dtype=fp16", "values that cancel", "values=opposed"},
    {"T=200 H=1 K=32 V=32 values=opposed"},
    // A decode step. With this seed one raw gate falls below -88, where exp(-g) overflows in fp32.
    {"T=1 B=4 H=2 K=32 V=32 gate=steep with=A_log,dt_bias seed=339"},
    // What trained models reach: no scaling, tokens far larger than the rest, and raw gates at which exp
    // overflows.
    {"T=20 H=2 K=32 V=32 scale=1", "a scale of 1", "scale!=default scale=1"},
    {"T=20 H=2 K=32 V=32 values=massive with=z", "massive tokens", "values=massive"},
    {"T=20 H=2 K=32 V=32 values=massive dtype=fp16"},  // whose squares overflow that type
    {"T=40 H=2 K=32 V=32 gate=saturated with=A_log,dt_bias", "raw gates near 100",
     "with=A_log gate=saturated"},
    {"T=100 H=2 K=32 V=32 gate=trained keys=trained beta=trained values=trained cotangent=trained"},
    // A slot times its stride passes 2^31, as in a pool of thousands of slots.
    {"B=2 T=1 H=2 K=32 V=32 with=state_indices pool_slots=8 layout=far"},
};

// The rows speak of the sizes K and V. Free sizes of other names stand in for them by turns, the last for V.
std::string name_in_rows(const Operator& op, const AxisSpec& axis) {
  if (axis.name == "K" || axis.name == "V" || !axis.choices.empty() || !axis.option.empty()) return axis.name;
  return (&op.sizes.back() - &axis) % 2 == 0 ? "V" : "K";
}

std::string with_own_sizes(const Operator& op, std::string_view row) {
  std::string text;
  for (const char& letter : row) {
    const auto stands_in = [&](const AxisSpec& axis) {
      return name_in_rows(op, axis) == std::string(1, letter);
    };
    const auto axis = std::ranges::find_if(op.sizes, stands_in);
    text += axis == op.sizes.end() || (letter != 'K' && letter != 'V') ? std::string(1, letter) : axis->name;
  }
  return text;
}

// A short axis of the state that no token has, so that it can only count the last tokens.
bool is_window(const Operator& op, const AxisSpec& axis) {
  constexpr int64_t kLongestWindow = 8;
  const auto in_tokens = [&](const auto& spec) {
    return contains(spec.axes, "T") && contains(spec.axes, axis.name);
  };
  const InputSpec* state = op.find_input(Role::state);
  return state != nullptr && contains(state->axes, axis.name) && axis.default_size <= kLongestWindow &&
         std::ranges::none_of(op.inputs, in_tokens) && std::ranges::none_of(op.outputs, in_tokens);
}

class List {
 public:
  List(const Operator& op, bool extreme)
      : op_(op), extreme_(extreme), base_(case_from(op, "T=70 H=1 group=2 gate=weak")) {
    add_rows(kFirstRows);
    add_options();
    add_optional_tensors();
    add_shared_options();
    add_rows(kLaterRows);
    add_listed_sizes();
    add_optional_steps();
    add_paths();
    add_everything();
    add_options_at_extremes();
    add_largest_sizes();
    add_lengths_at_sizes();
    add_serving_rows();
  }

  std::vector<Obligation> all;

 private:
  // It shows nothing if the operator lacks a key, or if the example does not meet it.
  void add(Case example, std::string_view what = "", const std::string& shows = "",
           Obligation::Rank rank = further) {
    if (!extreme_) example = without_extremes(example);
    if (!example.valid()) return;
    Obligation& added = all.emplace_back(std::string(what), rank, Limits(), example);
    try {
      if (!shows.empty()) added.shows = Limits(op_, {shows});
    } catch (const InputError&) {
      added.what.clear();
    }
    if (!added.is_met_by(traits_of(example, true))) added.what.clear();
  }

  void add_rows(std::span<const ObligationRow> rows) {
    std::string_view example;
    for (const ObligationRow& row : rows) {
      if (!row.example.empty()) example = row.example;
      add(case_from(op_, example), with_own_sizes(op_, row.what), with_own_sizes(op_, row.shows), row.rank);
    }
  }

  void add_serving_rows() {
    std::string example;
    for (const ServingRow& row : serving_rows()) {
      if (!row.example.empty()) example = fmt::format("H=1 group=2 K=32 V=16 gate=weak {}", row.example);
      Case c = without_unmet(case_from(op_, example));
      if (row.every_option) c = with_every_option(c);
      if (serving_features(c).empty() || !c.valid()) continue;
      add(c, row.what, fmt::format("with={} {}", kServing, row.shows));
      all.back().serving = true;
      if (all.back().what.empty()) all.pop_back();
    }
  }

  // The limits that say that a case has the option or tensor, and the unusual ones that this needs.
  std::string having(const std::string& name) const {
    const OptionSpec* option = op_.find_option(name);
    const InputSpec* input = op_.find_input(name);
    std::string text = option != nullptr ? name + "!=default" : "with=" + name;
    if (option == nullptr && input == nullptr) return text + " with=gradients";
    for (const Condition& need : option != nullptr ? option->needs : input->needs) {
      const OptionSpec* needed = op_.find_option(need);
      const InputSpec* tensor = op_.find_input(need);
      if (tensor != nullptr && tensor->presence == Presence::usual) continue;
      if (!need.starts_with('!') && (needed == nullptr || needed->default_text != "true"))
        text += " " + having(need);
    }
    return text;
  }

  static Case with_option(Case c, const std::string& name, const std::string& choice) {
    c.set(name, choice);
    const bool normalises = contains(c.op().inputs, name, &InputSpec::raw_when);
    if (normalises && find_key(c.op(), "values") != nullptr) c.set("values", "fading");
    return with_needs(c);
  }

  // As a model's layer calls it: with a raw gate, and each option changed that changes the arithmetic.
  Case with_every_option(const Case& plain) const {
    Case c = plain;
    for (const InputSpec& input : op_.inputs) {
      if (input.role == Role::gate_rate || input.role == Role::gate_bias) c.set_present(input.name, true);
    }
    for (const OptionSpec& option : op_.options) {
      const bool is_tile = option.kind == OptionKind::integer && option.divides.empty();
      if (option.serving || is_tile || option.kind == OptionKind::dtype ||
          contains(op_.outputs, option.name, &OutputSpec::when))
        continue;
      const std::vector<std::string>& choices = find_key(op_, option.name)->choices;
      const auto holds = [&](const Condition& need) { return plain.holds(need); };
      if (!choices.empty() && std::ranges::all_of(option.needs, holds)) c.set(option.name, choices.front());
    }
    return with_needs(c);
  }

  // Each option changed alone.
  void add_options() {
    for (const CaseKey& key : case_keys(op_)) {
      const OptionSpec* option = op_.find_option(key.name);
      if (key.serving || (option == nullptr && key.name != "per_channel")) continue;
      for (const std::string& choice : key.choices) {
        const Case c = with_option(base_, key.name, choice);
        const std::string exactly = fmt::format("{}={}", key.name, choice);
        if (option != nullptr && option->kind == OptionKind::real) {
          add(c, option->default_of != nullptr ? "another " + key.name : key.name, having(key.name));
          break;
        }
        add(c, choice == "true" ? key.name : exactly,
            option != nullptr && choice == "true" ? having(key.name) : exactly);
      }
    }
  }

  // Each present and absent, then all the usual ones left out together.
  void add_optional_tensors() {
    const Case usual = all.front().example;
    Case bare = base_;
    for (const OptionalTensor& tensor : optional_tensors(op_)) {
      if (tensor.serving()) continue;
      Case c = Case(base_).set_present(tensor.name, !tensor.usual);
      const Role role = tensor.input != nullptr ? tensor.input->role : Role::plain;
      const std::string name = tensor.input != nullptr ? tensor.name : "a gradient on " + tensor.output->name;
      if (role == Role::slots) c.set_lengths({1, 1, 5, 1}).set("pool", "padded");
      if (!tensor.usual) {
        add(with_needs(c), name, having(tensor.name));
        continue;
      }
      const bool defines_operator =
          role == Role::gate || role == Role::step || tensor.output == op_.outputs.data();
      add(usual, name, having(tensor.name),
          defines_operator ? essential : (role == Role::state ? core : further));
      add(c, tensor.input != nullptr ? "calls without " + name : "", "without=" + tensor.name);
      if (tensor.input != nullptr) bare.set_present(tensor.name, false);
    }
    add(bare);
  }

  // Options that share an alias, changed together: a kernel with one argument for them can do nothing else.
  void add_shared_options() {
    for (const SharedArgument& shared : shared_arguments(op_)) {
      Case c = base_;
      for (const OptionSpec* option : shared.options) {
        if (!option->samples.empty()) c = with_option(c, option->name, option->samples.front());
      }
      add(c);
    }
  }

  // An axis with only a few sizes, such as a chunk's, has code for each.
  void add_listed_sizes() {
    for (const AxisSpec& axis : op_.sizes) {
      for (const int64_t size : axis.option.empty() ? axis.choices : std::vector<int64_t>()) {
        const std::string exactly = fmt::format("{}={}", axis.name, size);
        add(Case(base_).set(axis.name, size), exactly, exactly);
      }
    }
  }

  // A word that is absent by default adds a step, such as an activation, to each of a kernel's paths.
  void add_optional_steps() {
    for (const OptionSpec& option : op_.options) {
      if (option.kind != OptionKind::word || !option.default_text.empty() || option.samples.empty()) continue;
      for (const char* keys :
           {"lengths=70,1,2,59", "T=1 B=3", "T=70 B=2 layout=fused", "T=70 layout=broadcast cotangent=ones"})
        add(with_option(case_from(op_, keys), option.name, option.samples.front()));
    }
  }

  // Decoding, packing and a pool often have code of their own, which must know grouped heads and options too.
  void add_paths() {
    for (const char* keys : {"T=1 B=3 H=2 group=3 K=32 V=64", "lengths=5,1,70 H=2 gate=weak",
                             "T=1 B=3 H=2 group=3 K=32 V=64 with=state_indices"})
      add(with_every_option(case_from(op_, keys)));
  }

  // Steps that are each right may come in the wrong order, as a residual before its activation.
  void add_everything() {
    Case c = with_every_option(base_);
    for (const InputSpec& input : op_.inputs) {
      if (input.presence == Presence::rare && !input.is_index()) c.set_present(input.name, true);
    }
    add(with_every_option(c));  // now with the options that need others
  }

  // An epsilon matters only for small values, and a cap for large ones. An activation may overflow.
  void add_options_at_extremes() {
    for (const OptionSpec& option : op_.options) {
      if (option.default_of != nullptr || !option.needs.empty()) continue;
      for (const std::string& sample : option.samples) {
        const auto add_with = [&](const char* keys) { add(case_from(op_, keys).set(option.name, sample)); };
        if (option.kind == OptionKind::word) add_with("T=20 H=2 values=massive");
        if (option.kind != OptionKind::real) continue;
        add_with("T=20 H=2 values=fading");
        add_with("T=20 H=2 values=large");
      }
    }
  }

  // A row of a model's width no longer fits one block of threads.
  void add_largest_sizes() {
    constexpr int64_t kLargestOfRows = 256;
    for (const AxisSpec& axis : op_.sizes) {
      if (axis.largest <= kLargestOfRows || !axis.choices.empty()) continue;
      for (const int64_t size : {axis.largest, axis.largest * 3 / 4}) {
        add(case_from(op_, "T=5 H=1").set(axis.name, size),
            size == axis.largest ? fmt::format("{} above {}", axis.name, kLargestOfRows) : "",
            fmt::format("{}>{}", axis.name, kLargestOfRows));
      }
    }
  }

  // Some sizes count tokens: a chunk's, or a convolution's window. Kernels branch on whether a sequence fills
  // one, and may do so differently on each of their paths.
  void add_lengths_at_sizes() {
    constexpr int64_t kLongestChunk = 256;
    for (const AxisSpec& axis : op_.sizes) {
      const bool window = is_window(op_, axis);
      std::vector<int64_t> sizes = filtered(axis.choices, [](int64_t size) { return size <= kLongestChunk; });
      if (window && sizes.empty()) sizes = {axis.default_size};
      for (const int64_t size : sizes) {
        std::vector<int64_t> lengths(window ? size + 1 : 3);  // up to one more than the size
        std::iota(lengths.begin(), lengths.end(), size + 2 - std::ssize(lengths));
        std::vector<std::string> paths{""};
        if (window) append(paths, {"without=initial_state", "with=state_indices"});
        for (const std::string& path : paths) {
          Case c = case_from(op_, "B=2 H=1 " + path).set(axis.option.empty() ? axis.name : axis.option, size);
          for (const int64_t length : lengths) add(c.set("T", length));
          add(c.set("B", "").set("T", "").set_lengths(lengths));
        }
      }
    }
  }

  const Operator& op_;
  bool extreme_;
  Case base_;
};

}  // namespace

bool Obligation::is_met_by(const Traits& traits) const {
  return std::ranges::all_of(shows.all(), [&](const Limit& limit) {
    if (limit.key == "T") return limit.allows(std::ranges::max(traits.numbers.at("T")));
    return limit.holds(traits) && (limit.choices.empty() || traits.choices.contains(limit.key));
  });
}

bool Obligation::implies(const Obligation& other) const {
  return std::ranges::all_of(
      other.shows.all(), [&](const Limit& limit) { return contains(shows.all(), limit.text, &Limit::text); });
}

const std::vector<Obligation>& obligations(const Operator& op, bool extreme) {
  static std::mutex mutex;
  static std::map<std::pair<const Operator*, bool>, std::vector<Obligation>> lists;
  const std::lock_guard lock(mutex);
  std::vector<Obligation>& list = lists[{&op, extreme}];
  if (list.empty()) list = List(op, extreme).all;
  return list;
}

std::optional<Case> example_inside(const Obligation& obligation, const Space& space, const Limits& limits) {
  if (!obligation.serving) return inside(obligation.example, space, limits);
  const std::vector<std::string> explored = explored_features(obligation.example.op(), space, limits);
  if (explored.empty()) return std::nullopt;
  const Case c = inside(with_serving_only(obligation.example, explored), space, limits);
  return limits.admit(c) && obligation.is_met_by(traits_of(c)) ? std::optional(c) : std::nullopt;
}

Case case_from(const Operator& op, std::string_view keys) {
  Case c(op);
  for (const std::string& word : words_of(keys)) {
    const std::vector<std::string> pair = split(word, '=');
    if (pair[0] == "group") set_heads(c, c.size("H"), std::stoll(pair[1]));
    for (const AxisSpec& axis : op.sizes) {
      if (name_in_rows(op, axis) == pair[0]) c.set(axis.name, nearest_size(axis, std::stoll(pair[1])));
    }
    const CaseKey* key = find_key(op, pair[0]);
    if (key == nullptr || key->kind == CaseKey::Kind::size) continue;
    if (key->kind == CaseKey::Kind::tensors) {
      for (const std::string& name : split(pair[1], ',')) {
        if (contains(key->choices, name)) c.set_present(name, key->name == "with");
      }
    } else if (key->choices.empty() || key->kind == CaseKey::Kind::option ||
               contains(key->choices, pair[1])) {
      c.set(key->name, pair[1]);
    }
  }
  return c.size("copies") > 1 ? without_states(c) : c;
}

}  // namespace fla_verify
