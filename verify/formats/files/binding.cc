#include "verify/formats/files/binding.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "reference/tensor/error.h"
#include "verify/formats/files/binding_steps.h"
#include "verify/formats/files/names.h"
#include "verify/text/lists.h"
#include "verify/text/wording.h"

namespace fla_verify {
namespace {

constexpr const char* kEverything = "*";

std::vector<std::string> names_in(const Dump& dump) {
  return mapped(dump.tensors, [](const auto& entry) { return entry.first; });
}

InputError no_operator(const Dump& dump) {
  const std::vector<std::string> names = mapped(likely_operators(dump), &Operator::name);
  return {"the file names no operator", "it has no key 'op'.",
          names.empty() ? "pass --op NAME; `fla-verify list` prints the names."
                        : fmt::format("pass --op NAME. Its tensors fit {}.", fmt::join(names, ", "))};
}

// Tensors and values under the prefix, and the values at the top.
Dump narrowed(Dump dump, const BindSettings& settings) {
  if (!settings.map.contains(kEverything)) return dump;
  const std::string& prefix = settings.map.at(kEverything);
  const std::vector<std::string> all = names_in(dump);
  const auto outside = [&](const std::string& name) {
    return !contains(settings.map, name, &Metadata::value_type::second) && !name.starts_with(prefix + ".") &&
           !name.starts_with(prefix + "/");
  };
  std::erase_if(dump.tensors, [&](const auto& entry) { return outside(entry.first); });
  std::erase_if(dump.values, [&](const auto& entry) {
    return outside(entry.first) && leaf_of(entry.first) != entry.first;
  });
  if (!dump.tensors.empty()) return dump;
  throw InputError(fmt::format("--map keeps what lies under '{}'", prefix), "no tensor's name starts so.",
                   fmt::format("give the start of one of {}.", quoted_list(all)));
}

bool holds_integers(const StoredTensor& stored) {
  return stored.guess.empty() && stored.type.find("int") != std::string::npos;
}

// One --map serves a folder that holds calls of several operators.
bool is_any_operators(const std::string& tensor) {
  return std::ranges::any_of(operators(),
                             [&](const Operator* op) { return kind_of(*op, tensor).has_value(); });
}

class Binder {
 public:
  Binder(const Operator& op, const Dump& dump, const BindSettings& settings)
      : op_(op), dump_(dump), settings_(settings), bound_{.op = &op, .notes = dump.notes} {}

  Bound bind() && {
    bind_mapped();
    bind_named();
    require_inputs();
    require_nothing_overlooked();
    note_names();
    bound_.contents.metadata = bind_values(op_, dump_, settings_, bound_.notes);
    for (const auto& [target, origin] : bound_.origins) bound_.contents.tensors[target] = load(origin);
    if (is_foreign()) restore_stored_states(bound_, dump_);
    restore_axes(bound_, dump_.case_file);
    apply_gate_flag(bound_, is_known_absent(op_.find_input(Role::gate_rate)));
    restore_gate_shapes(bound_);
    if (is_foreign()) {  // the types and options in our own files are meant
      restore_layer_shapes(bound_);
      restore_types(bound_, dump_.case_file);
      unify_types(bound_);
      infer_engine_options(bound_);
    }
    return std::move(bound_);
  }

 private:
  bool is_foreign() const { return !bound_.contents.metadata.contains(kVersionKey); }

  Tensor load(const std::string& name) const try {
    return dump_.tensors.at(name).load();
  } catch (const InputError& error) {
    throw error.within(fmt::format("tensor '{}'", name));
  }

  // Whether --map, or a None in the dump, says that the call had no such input.
  bool is_known_absent(const InputSpec* input) const {
    if (input == nullptr) return false;
    return settings_.map.contains(input->name) || std::ranges::any_of(dump_.values, [&](const auto& value) {
             return is_none(value.second) && tensor_meaning(op_, value.first) == input->name;
           });
  }

  bool wanted(const std::string& target) const {
    const Field::Kind kind = kind_of(op_, target).value();
    const bool backward = kind == Field::Kind::cotangent || kind == Field::Kind::gradient;
    return !(backward && settings_.forward_only) && !(is_result(op_, target) && !settings_.results);
  }

  // The whole name, or an end of it that only one tensor has.
  std::string find_mapped(const std::string& target, const std::string& given) const {
    if (dump_.tensors.contains(given)) return given;
    const auto matches =
        filtered(names_in(dump_), [&](const auto& name) { return name.ends_with("." + given); });
    if (matches.size() == 1) return matches.front();
    throw InputError(fmt::format("--map takes {} from '{}'", target, given),
                     matches.empty() ? "the dump has no such tensor." : "several tensors' names end so.",
                     fmt::format("use one of {}.", quoted_list(matches.empty() ? names_in(dump_) : matches)));
  }

  void bind_mapped() {
    const std::vector<std::string> targets = tensor_names(op_);
    for (const auto& [target, given] : settings_.map) {
      if (target == kEverything || (given.empty() && is_any_operators(target))) continue;
      if (!contains(targets, target)) {
        throw InputError(fmt::format("--map names '{}'", target),
                         fmt::format("{} has no such tensor. Its name goes first, as in --map {}={}.",
                                     op_.name, targets.front(), target),
                         suggest(target, targets));
      }
      if (given.empty()) continue;
      const std::string origin = find_mapped(target, given);
      mapped_.insert(origin);
      if (wanted(target)) bound_.origins[target] = origin;
    }
  }

  void bind_named() {
    for (const auto& [name, stored] : dump_.tensors) {
      if (mapped_.contains(name)) continue;
      const std::optional<std::string> target = tensor_meaning(op_, name);
      if (!target && leaf_of(name) != kDraftRows) unknown_.push_back(name);
      if (target && settings_.map.contains(*target)) overridden_.push_back(name);
      if (!target || settings_.map.contains(*target) || !wanted(*target)) continue;
      const std::string& rival = bound_.origins.try_emplace(*target, name).first->second;
      if (rival == name || load(rival).identical(load(name))) continue;
      throw InputError(
          fmt::format("both '{}' and '{}' could be {}", rival, name, *target), "they differ.",
          fmt::format("pass --map {0}={1} or --map {0}={2}. To pick one call of many, pass --map '*=PREFIX'.",
                      *target, rival, name));
    }
  }

  void require_inputs() const {
    std::vector<std::string> missing;
    for (const InputSpec& spec : op_.inputs) {
      if (spec.presence == Presence::required && !bound_.origins.contains(spec.name))
        missing.push_back(spec.name);
    }
    if (missing.empty()) return;
    throw InputError(fmt::format("{}: the input{} {} {} missing", op_.name, missing.size() == 1 ? "" : "s",
                                 fmt::join(missing, ", "), missing.size() == 1 ? "is" : "are"),
                     unknown_.empty()
                         ? "no tensor has such a name."
                         : fmt::format("no tensor has such a name, and these have no meaning yet: {}.",
                                       quoted_list(unknown_)),
                     fmt::format("save what is missing, or say which tensor is which with --map {}=NAME.",
                                 fmt::join(missing, "=NAME,")));
  }

  // Whether a tensor has the sizes that the bound tensors give a field's axes. Their order does not count,
  // since it is not settled yet.
  bool has_shape_of(const std::string& field, const StoredTensor& stored) const {
    const std::vector<std::string> axes = axes_of(op_, field, static_cast<int>(stored.shape.size()));
    return !axes.empty() && (has_sizes(stored.shape, axes, false) || has_sizes(stored.shape, axes, true));
  }

  bool could_be(const InputSpec& spec, const StoredTensor& stored) const {
    if (!holds_integers(stored)) return spec.presence == Presence::usual && has_shape_of(spec.name, stored);
    return spec.role == Role::offsets && stored.shape.size() == 1 && stored.shape[0] > 1 &&
           stored.load().get(0) == 0;
  }

  bool could_be(const OutputSpec& spec, const StoredTensor& stored) const {
    return !spec.serving && !holds_integers(stored) && has_shape_of(spec.name, stored);
  }

  bool has_sizes(Shape shape, const std::vector<std::string>& axes, bool head_first) const {
    std::map<std::string, int64_t> sizes;
    for (const auto& [target, origin] : bound_.origins) {
      const Shape& known = dump_.tensors.at(origin).shape;
      std::vector<std::string> own = axes_of(op_, target, static_cast<int>(known.size()));
      const bool by_token = own.size() >= 3 && own[1] == "T";  // these decide: a state may be transposed
      if (head_first && by_token) std::swap(own[1], own[2]);
      for (std::size_t a = 0; a < own.size(); ++a) {
        if (by_token || !sizes.contains(own[a])) sizes[own[a]] = known[a];
      }
    }
    for (const std::string& axis : axes) {
      if (!sizes.contains(axis)) continue;
      const auto match = std::ranges::find(shape, sizes.at(axis));
      if (match == shape.end()) return false;
      shape.erase(match);
    }
    return true;
  }

  void require_no_value_for(const InputSpec& spec) const {
    for (const auto& [name, text] : dump_.values) {
      if ((!text.starts_with('[') && text != kSkipped) || tensor_meaning(op_, name) != spec.name) continue;
      throw InputError(
          fmt::format("'{}' would be {}, but it is {:.40}", name, spec.name, text),
          "that cannot be read as a tensor.",
          fmt::format("save it as a plain tensor, or pass --map {}= if the call had none.", spec.name));
    }
  }

  bool is_open(const std::string& target) const {
    return wanted(target) && !bound_.origins.contains(target) && !settings_.map.contains(target);
  }

  // The absent inputs or outputs that an unknown tensor could be.
  std::vector<std::string> readings(const auto& specs, const std::string& name) const {
    std::vector<std::string> targets;
    for (const auto& spec : specs) {
      if (is_open(spec.name) && could_be(spec, dump_.tensors.at(name))) targets.push_back(spec.name);
    }
    return targets;
  }

  // The absent gradients that it could be, in a dump that has others.
  std::vector<std::string> gradient_readings(const std::string& name) const {
    const auto kind = [&](const auto& bound) { return kind_of(op_, bound.first); };
    const StoredTensor& stored = dump_.tensors.at(name);
    if (holds_integers(stored) || !contains(bound_.origins, Field::Kind::gradient, kind)) return {};
    std::vector<std::string> targets;
    for (const auto& [input, origin] : bound_.origins) {
      if (op_.find_input(input) != nullptr && is_open("d" + input) &&
          dump_.tensors.at(origin).shape == stored.shape)
        targets.push_back("d" + input);
    }
    return targets;
  }

  // Taking an optional input for absent, when it is only misnamed, would blame a correct kernel. Judging the
  // other results without a misnamed one would pass a wrong kernel.
  void require_nothing_overlooked() const {
    for (const InputSpec& spec : op_.inputs) {
      if (is_open(spec.name)) require_no_value_for(spec);
    }
    const bool has_result =
        std::ranges::any_of(bound_.origins, [&](const auto& bound) { return is_result(op_, bound.first); });
    for (const std::string& name : unknown_) {
      std::vector<std::string> targets = readings(op_.inputs, name);
      std::vector<std::string> results = readings(op_.outputs, name);
      append(results, gradient_readings(name));
      if (targets.empty() && (!has_result || results.empty())) continue;
      append(targets, results);
      throw InputError(fmt::format("'{}' could be {}", name, fmt::join(targets, " or ")),
                       "it has the shape for that, and no tensor has such a name.",
                       fmt::format("pass --map {}={}, or --map {}= if the call had none.",
                                   fmt::join(targets, "=" + name + " or --map "), name, targets.front()));
    }
  }

  void note_names() {
    std::vector<std::string> renamed;
    std::map<std::string, std::vector<std::string>> guesses;
    for (const auto& [target, origin] : bound_.origins) {
      const bool plain = origin == target || (dump_.case_file && leaf_of(origin) == target);
      if (!plain && !mapped_.contains(origin)) renamed.push_back(fmt::format("{} from '{}'", target, origin));
      if (const std::string& guess = dump_.tensors.at(origin).guess; !guess.empty())
        guesses[guess].push_back(origin);
    }
    if (!renamed.empty()) bound_.notes.push_back("read " + joined(renamed, ", "));
    for (const auto& [guess, names] : guesses) bound_.notes.push_back(quoted_list(names) + ": " + guess);
    append(unknown_, overridden_);
    if (!unknown_.empty()) bound_.notes.push_back("these tensors are not used: " + quoted_list(unknown_));
  }

  const Operator& op_;
  const Dump& dump_;
  const BindSettings& settings_;
  Bound bound_;
  std::set<std::string> mapped_;
  std::vector<std::string> unknown_, overridden_;
};

}  // namespace

std::vector<const Operator*> likely_operators(const Dump& dump) {
  std::map<std::size_t, std::vector<const Operator*>> by_count;
  for (const Operator* op : operators()) {
    std::set<std::string> found;
    for (const auto& [name, stored] : dump.tensors) {
      const std::string target = tensor_meaning(*op, name).value_or("");
      if (!axes_of(*op, target, static_cast<int>(stored.shape.size())).empty()) found.insert(target);
    }
    const auto is_there = [&](const InputSpec& spec) {
      return spec.presence != Presence::required || found.contains(spec.name);
    };
    if (std::ranges::all_of(op->inputs, is_there)) by_count[found.size()].push_back(op);
  }
  return by_count.empty() ? std::vector<const Operator*>() : by_count.rbegin()->second;
}

Bound bind_dump(const Dump& whole, const BindSettings& settings) {
  const Dump dump = narrowed(whole, settings);
  const Operator* op = named_operator(dump, settings);
  if (op == nullptr) throw no_operator(dump);
  return Binder(*op, sort_scalars(*op, dump), settings).bind();
}

CaseFile assemble_case(const Bound& bound) {
  CaseFile file = assemble_case(bound.contents);
  file.notes.insert(file.notes.begin(), bound.notes.begin(), bound.notes.end());
  return file;
}

}  // namespace fla_verify
