#include "fuzz/scenarios/engine.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "fuzz/scenarios/alone.h"
#include "reference/core/serving.h"
#include "verify/cases/random.h"
#include "verify/check/checker/limited.h"
#include "verify/execute/outcome.h"
#include "verify/execute/translated.h"
#include "verify/explain/causes.h"
#include "verify/explain/where.h"
#include "verify/text/lists.h"
#include "verify/text/wording.h"

namespace fla_verify::scenarios {
namespace {

using Kind = Step::Kind;

// Slot 0 stays idle, since some engines reserve it.
constexpr int64_t kSlots = 1 + kSeats * kMostDrafts;

struct Request {
  Alone alone;
  bool fresh = true;
  int64_t accepted = 1;  // in its last step: see column()

  int64_t column() const {
    return std::max<int64_t>(accepted - 1, 0);
  }  // of its seat's slots, with its state
};

struct Prefix {
  Alone alone;
  Tensor state;
};

Tensor state_at(const Field& field, const Tensor& tensor, int64_t position) {
  Shape shape = field.sizes();
  if (field.head_axis() >= 0) shape.insert(shape.begin(), field.heads());
  shape.insert(shape.begin(), field.positions());
  return tensor.reshaped(shape).slice(0, position, position + 1);
}

class Engine {
 public:
  Engine(const Operator& op, const std::vector<Server>& servers, const Space& space, uint64_t seed,
         PassedCalls& passed)
      : op_(op),
        state_(resumed_state(op)),
        servers_(servers),
        space_(shared_space(op, servers, space, seed)),
        seed_(seed),
        passed_(passed),
        slots_(kSlots - 1) {
    std::iota(slots_.begin(), slots_.end(), 1);
    for (int64_t n = 1; n < std::ssize(slots_); ++n)
      std::swap(slots_[n], slots_[RandomKey(seed).at(n).below(n + 1)]);

    // What earlier requests have left behind.
    const Case junk =
        with_fixed_keys(Case(op).set("T", 1), space_).set("B", kSlots).set("seed", fmt::to_string(seed));
    pool_ = build_call(Case(junk).set_present(state_.resumes, true), false).tensor(state_.resumes);
  }

  // Returns whether the scenario goes on.
  bool take(const Step& step) {
    if (step.calls_kernel()) return call(step);
    for (const Row& row : step.rows) {
      requests_[row.seat] = {};
      if (step.kind != Kind::resume) continue;
      requests_[row.seat] = {prefix_.alone, false};
      put(slot(row.seat, 0), prefix_.state);
    }
    return true;
  }

  CaseReport report;

 private:
  int64_t slot(int seat, int64_t column) const {
    return seat == kPadding ? -1 : slots_[int64_t{seat} * kMostDrafts + column % kMostDrafts];
  }
  int64_t live_slot(int seat) const { return seat == kPadding ? -1 : slot(seat, requests_[seat].column()); }
  Tensor held(int64_t slot) const { return pool_.slice(0, slot, slot + 1); }
  void put(int64_t slot, const Tensor& state) {
    pool_ = pool_.clone();  // a call may share its elements
    pool_.write(slot * state.size(), state.values());
  }

  // A batch that no form takes loses its padding, and then is split.
  bool call(const Step& step) {
    const Server& server = servers_[step.has_drafts() ? 2 : (step.kind == Kind::decode ? 1 : 0)];
    std::string refusal = "no form of the call lies inside its limits";
    const std::vector<Variant> variants = server.variants(op_);
    for (size_t v = 0; v < variants.size(); ++v) {
      const Variant& variant = variants[(v + (step.kind == Kind::prefill ? 0 : seed_)) % variants.size()];
      for (Case form : forms_of(step, op_, server, variant, space_, seed_)) {
        form.set("seed", fmt::to_string(RandomKey(seed_).at("call").at(calls_).bits()));
        const Call call = expressible(scheduled(step, form), server.settings.convention);
        Limited limited(*server.implementation, op_, server.settings.limits);
        Run run = Translated(limited, server.settings.convention).run(call, {variant.name, form.layout()});
        run.precision = server.settings.precision.value_or(run.precision);
        if (run.outcome != Run::Outcome::unsupported)
          return judged(step, form, call, run) && commit(step, form, call, run);
        refusal = run.message;
      }
    }
    const std::vector<Row> live = filtered(step.rows, [](const Row& row) { return row.seat != kPadding; });
    if (live != step.rows) return call({step.kind, live});
    if (live.size() > 1)
      return std::ranges::all_of(live, [&](const Row& row) { return call({step.kind, {row}}); });
    report = {.message = fmt::format("the {} kernel declined: {}", server.role, refusal)};
    return false;
  }

  // The form's tokens, on the engine's pool and slots.
  Call scheduled(const Step& step, const Case& form) {
    const Call drawn = build_call(form, false);
    Tensors changed;
    const auto give = [&](const std::string& name, int64_t columns, const auto& value) {
      const Field* field = drawn.find_field(name);
      if (field == nullptr) return;
      std::vector<double> values;
      for (size_t n = 0; n < step.rows.size(); ++n) {
        for (int64_t i = 0; i < (field->per_token() ? drawn.sequences()[n].length() : columns); ++i)
          values.push_back(static_cast<double>(value(step.rows[n].seat, i)));
      }
      Shape shape = field->shape;
      if (columns > 1) shape.back() = columns;
      values.resize(element_count(shape), -1);
      changed[name] = Tensor(field->dtype, shape, values);
    };
    const auto request = [&](int seat) {
      return seat == kPadding ? Request{.fresh = false} : requests_[seat];
    };
    const auto in_seat = [&](int seat, int64_t column) { return slot(seat, column); };
    const int64_t fewest = form.holds(kAcceptedTokens) && form.text("accepted") == "none" ? 0 : 1;
    give(kHasInitialState, 1, [&](int seat, int64_t) { return !request(seat).fresh; });
    give(kAcceptedTokens, 1, [&](int seat, int64_t) { return std::max(request(seat).accepted, fewest); });
    give(kTokenStateIndices, 1, in_seat);
    give(kFinalStateIndices, 1, [&](int seat, int64_t) {
      return form.holds(kTokenStateIndices) ? -1 : slot(seat, request(seat).column() + 1);
    });

    Tensor pool = pool_.clone();
    for (const Row& row : step.rows) {
      if (!request(row.seat).fresh || form.holds(kHasInitialState)) continue;
      const int64_t size = pool.size() / kSlots;
      pool.write(live_slot(row.seat) * size, std::vector<double>(size));
    }
    if (!drawn.pooled()) {
      changed[state_.resumes] =
          pool.take(0, mapped(step.rows, [&](const Row& row) { return live_slot(row.seat); }));
    } else if (const std::string& name = op_.find_input(Role::slots)->name; form.holds(kAcceptedTokens)) {
      give(name, kMostDrafts, in_seat);
    } else {
      give(name, 1, [&](int seat, int64_t) { return live_slot(seat); });
    }
    changed.try_emplace(state_.resumes, pool);
    return drawn.with(changed);
  }

  bool judged(const Step& step, const Case& form, const Call& call, const Run& run) {
    ++calls_;
    CaseReport own{.variant = run.variant, .precision = std::string(name_of(run.precision))};
    for (const Sequence& s : call.sequences())
      own.sequence_starts.push_back(s.batch * call.size("T") + s.begin);
    if (record_outcome(call, run, own)) {
      own.tensors = judge(call, {run.results, run.precision});
      if (!is_failure(own.status)) own.status = combined_status(own.tensors);
      own.where = describe_where(call, own.tensors);
      if (own.status == Status::fail) own.cause = find_cause(call, {run.results, run.precision}, own.tensors);
      if (const auto* unsure = find_in(own.tensors, Status::inconclusive, &TensorVerdict::status))
        own.message = unsure->note;
    }
    own.where = fmt::format("in '{}', called like '{}'{}{}", to_text({step}),
                            Case(form).set("seed", "").line(), own.where.empty() ? "" : "; ", own.where);
    const bool passed = own.status == Status::pass;
    if (!passed || own.worst_ratio() >= report.worst_ratio()) report = own;
    report.where = own.where;
    if (passed) count(step, form, call);
    return passed;
  }

  void count(const Step& step, const Case& form, const Call& call) {
    passed_.extent.add(op_, traits_of(form, false));
    std::map<std::string, int64_t>& counts = passed_.counts[step.kind];
    ++counts[kAnyCall];
    for (const std::string& feature : serving_features(call)) ++counts[feature];
    if (call.pooled()) ++counts[op_.find_input(Role::slots)->name];
    if (contains(step.rows, kPadding, &Row::seat)) ++counts["padding"];
  }

  // The states that the kernel has stored for a sequence, by token.
  static std::map<int64_t, Tensor> stored_states(const Call& call, const Run& run, int64_t sequence) {
    std::map<int64_t, Tensor> states;
    for (const Field& field : call.results()) {
      if (!field.holds_states() || !run.results.contains(field.name)) continue;
      for (const StateStore& store : state_stores(call, field)) {
        if (store.sequence == sequence && store.token >= 0)
          states.try_emplace(store.token, state_at(field, run.results.at(field.name), store.position));
      }
    }
    return states;
  }

  // Each request goes on from the state after its last token that stands. The cache keeps a prefill's first
  // checkpoint.
  bool commit(const Step& step, const Case& form, const Call& call, const Run& run) {
    if (call.pooled() && run.results.contains(state_.name))
      pool_ = run.results.at(state_.name).cast(pool_.dtype());
    for (int64_t n = 0; n < std::ssize(step.rows); ++n) {
      const Row& row = step.rows[n];
      if (row.seat == kPadding) continue;
      Request& request = requests_[row.seat];
      const Sequence& sequence = call.sequences()[n];
      const int64_t last = step.has_drafts() ? std::max<int64_t>(row.accepted, 1) - 1 : sequence.length() - 1;
      const std::map<int64_t, Tensor> states = stored_states(call, run, n);
      if (!states.contains(last)) {
        report = {.message = fmt::format("the kernel returned no state for '{}'", form.line())};
        return false;
      }
      if (step.kind == Kind::prefill) {
        prefix_ = {request.alone, states.begin()->second};
        prefix_.alone.advance(call, sequence, states.begin()->first, run.precision);
      }
      request.alone.advance(call, sequence, last, run.precision);
      request.fresh = false;
      if (step.has_drafts() || form.holds(kAcceptedTokens) || form.holds(kTokenStateIndices)) {
        request.accepted = row.accepted;
      } else if (form.holds(kFinalStateIndices)) {
        request.accepted = (request.column() + 1) % kMostDrafts + 1;
      }
      put(live_slot(row.seat), states.at(last));
      if (const double ratio = request.alone.ratio(held(live_slot(row.seat))); ratio > 1) {
        report.message =
            fmt::format("request {} has drifted from the state that it would have alone, {}× over the limit",
                        row.seat, format_ratio(ratio));
        report.status = Status::fail;
        return false;
      }
    }
    return true;
  }

  const Operator& op_;
  const OutputSpec& state_;
  const std::vector<Server>& servers_;
  Space space_;
  uint64_t seed_;
  PassedCalls& passed_;
  std::vector<int64_t> slots_;  // of each seat in turn
  Tensor pool_;
  std::array<Request, kSeats> requests_;
  Prefix prefix_;
  int64_t calls_ = 0;
};

}  // namespace

CaseReport play(const Steps& steps, const Operator& op, const std::vector<Server>& servers,
                const Space& space, uint64_t seed, PassedCalls& passed) {
  Engine engine(op, servers, space, seed, passed);
  for (const Step& step : steps) {
    if (!engine.take(step)) break;
  }
  CaseReport report = std::move(engine.report);
  if (!is_failure(report.status)) report.where.clear();
  report.op = op.name;
  report.name = fmt::format("{} (seed {})", to_text(steps), seed);
  return report;
}

}  // namespace fla_verify::scenarios
