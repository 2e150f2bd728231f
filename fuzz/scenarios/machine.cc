#include "fuzz/scenarios/machine.h"

#include <rapidcheck.h>
#include <rapidcheck/state.h>

#include <algorithm>

#include "verify/text/lists.h"

namespace fla_verify::scenarios {
namespace {

namespace gen = rc::gen;
using Kind = Step::Kind;

// The machine only draws: an Engine plays the steps, so that a list that is typed in replays the same way.
using Command = rc::state::Command<Schedule, Steps>;

constexpr int kMostSteps = 40, kFewestCalls = 6;

// Shrinking may take away a request's admission. The later steps then go on without it.
struct Scheduled : Command {
  explicit Scheduled(Step drawn) : step(std::move(drawn)) {}

  void checkPreconditions(const Schedule& schedule) const override {
    RC_PRE(!schedule.allowed_part(step).rows.empty());
  }
  void apply(Schedule& schedule) const override { schedule.apply(step); }
  void run(const Schedule& schedule, Steps& steps) const override {
    steps.push_back(schedule.allowed_part(step));
  }

  Step step;
};

rc::Seq<Step> simpler(const Step& step) {
  Steps steps;
  const auto add = [&](size_t i, const Row& row) {
    if (row != step.rows[i]) steps.emplace_back(step).rows[i] = row;
  };
  for (size_t i = 0; i < step.rows.size(); ++i) {
    std::vector<Row>& rows = steps.emplace_back(step).rows;
    rows.erase(rows.begin() + static_cast<int64_t>(i));
  }
  if (step.kind == Kind::resume) steps.push_back({Kind::admit, step.rows});
  if (step.kind == Kind::tree) steps.push_back({Kind::draft, step.rows});
  for (size_t i = 0; i < step.rows.size(); ++i) {
    const Row row = step.rows[i];
    rc::seq::forEach(rc::shrink::towards<int64_t>(row.tokens, 1),
                     [&](int64_t tokens) { add(i, {row.seat, tokens, std::min(row.accepted, tokens)}); });
    add(i, {row.seat, row.tokens, 1});
  }
  return rc::seq::fromContainer(std::move(steps));
}

Step draw_step(const Schedule& schedule, const std::vector<Kind>& calls) {
  const auto seats_for = [&](Kind kind) {
    std::vector<int> seats;
    for (int seat = 0; seat < kSeats; ++seat) {
      if (schedule.allows(kind, seat)) seats.push_back(seat);
    }
    return seats;
  };
  std::vector<Kind> kinds{Kind::admit, Kind::admit, Kind::resume, Kind::evict};
  for (int weight = 0; weight < 2; ++weight) append(kinds, calls);
  Step step{*gen::elementOf(filtered(kinds, [&](Kind kind) { return !seats_for(kind).empty(); }))};

  // Most batches of drafts have one length, as most kernels need.
  const int64_t drafts = *gen::inRange(2, kMostDrafts + 1);
  const bool ragged = *gen::inRange(0, 4) == 0;
  std::vector<int> seats = seats_for(step.kind);
  do {
    Row& row = step.rows.emplace_back(Row{*gen::elementOf(seats)});
    std::erase(seats, row.seat);
    if (step.kind == Kind::prefill)
      row.tokens = *gen::oneOf(gen::inRange(1, 5), gen::inRange(5, 63), gen::inRange(63, 140));
    if (step.has_drafts()) {
      row.tokens = ragged ? *gen::inRange(1, kMostDrafts + 1) : drafts;
      row.accepted = *gen::inRange<int64_t>(0, row.tokens + 1);
    }
  } while (!seats.empty() && step.kind != Kind::evict && *gen::inRange(0, 4) > 0);
  if (step.kind > Kind::prefill && *gen::inRange(0, 3) == 0)
    step.rows.insert(step.rows.begin() + *gen::inRange<int64_t>(0, std::ssize(step.rows) + 1), {kPadding});
  return step;
}

}  // namespace

rc::Shrinkable<Steps> draw_steps(uint64_t seed, const std::vector<Kind>& kinds) {
  const auto next = [kinds](const Schedule& schedule) {
    const auto drawn = gen::resize(rc::kNominalSize, gen::exec([=] { return draw_step(schedule, kinds); }));
    return gen::map(gen::shrink(gen::noShrink(drawn), simpler),
                    [](Step step) -> std::shared_ptr<const Command> {
                      return std::make_shared<Scheduled>(std::move(step));
                    });
  };
  const rc::Gen<Steps> scenarios =
      gen::map(rc::state::gen::commands(Schedule(), next), [](const rc::state::Commands<Command>& commands) {
        Steps steps;
        rc::state::runAll(commands, Schedule(), steps);
        return steps;
      });
  for (rc::Random random(seed);;) {
    rc::Shrinkable<Steps> drawn = scenarios(random.split(), kMostSteps);
    if (std::ranges::count_if(drawn.value(), &Step::calls_kernel) >= kFewestCalls) return drawn;
  }
}

}  // namespace fla_verify::scenarios
