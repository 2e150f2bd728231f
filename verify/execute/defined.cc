#include "verify/execute/defined.h"

#include <fmt/format.h>
#include <omp.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <cstdlib>
#include <deque>
#include <map>
#include <mutex>
#include <nlohmann/json.hpp>

#include "reference/core/stand_in.h"
#include "reference/tensor/error.h"
#include "verify/cases/keys.h"
#include "verify/cases/random.h"
#include "verify/execute/installation.h"
#include "verify/execute/kernel.h"
#include "verify/execute/process.h"
#include "verify/execute/protocol.h"

namespace fla_verify {

NLOHMANN_JSON_SERIALIZE_ENUM(Role, {{Role::plain, "plain"},
                                    {Role::query, "query"},
                                    {Role::key, "key"},
                                    {Role::written_key, "unit"},
                                    {Role::value, "value"},
                                    {Role::gate, "log_decay"},
                                    {Role::step, "step"},
                                    {Role::state, "state"},
                                    {Role::positive, "positive"},
                                    {Role::derived, "index"},
                                    {Role::derived, "decay_logit"}})
NLOHMANN_JSON_SERIALIZE_ENUM(OptionKind, {{OptionKind::flag, "bool"},
                                          {OptionKind::real, "float"},
                                          {OptionKind::integer, "int"},
                                          {OptionKind::word, "str"}})

// Channel finds this by its argument's namespace.
static void transfer(Channel& channel, Rounding& r) {  // NOLINT(misc-use-anonymous-namespace)
  channel(r.kind, r.precision, r.seed, r.fp16_inputs);
}

namespace {

using Json = nlohmann::json;
using Names = std::vector<std::string>;

constexpr const char* kVariable = "FLA_VERIFY_DEFINED";
constexpr std::string_view kSocket = "socket:";

// The way to a reference, which opens when it is first needed. It serves one thread at a time.
class Connection {
 public:
  explicit Connection(std::string source) : source_(std::move(source)) {}
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;
  ~Connection() {
    if (socket_ >= 0) close(socket_);
  }

  std::string spec() {
    return talk([&](Channel&) { return spec_; });
  }

  std::vector<Tensors> evaluate(const Call& call, std::span<const Rounding> runs, double* peak) {
    return talk([&](Channel& channel) {
      channel.send(call.tensors(), call.options(), std::vector(runs.begin(), runs.end()), peak != nullptr);
      auto results = answer<std::vector<Tensors>>(channel);
      const auto largest = channel.receive<double>();
      if (peak != nullptr) *peak = largest;
      return results;
    });
  }

 private:
  template <class Answer>
  static Answer answer(Channel& channel) {
    Reply reply = Reply::bad_input;
    channel(reply);
    if (reply == Reply::ready) return channel.receive<Answer>();
    std::string problem, cause, fix;
    channel(problem, cause, fix);
    throw InputError(problem, cause, fix);
  }

  // In a worker, the time that the reference takes is no hang of the kernel.
  Channel open() {
    if (!source_.starts_with(kSocket)) {
      Launch launch = {python_worker(), {{"OMP_NUM_THREADS", "1"}}};
      launch.command.insert(launch.command.end() - 1, source_);
      return process_.emplace(launch).channel(nullptr, [] {
        report_progress();
        return false;
      });
    }
    sockaddr_un address = {.sun_family = AF_UNIX};
    source_.copy(address.sun_path, sizeof address.sun_path - 1, kSocket.size());
    socket_ = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (connect(socket_, reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0)
      throw ChannelBroken("a closed connection");
    return Channel(socket_, [this](short events) {
      constexpr int kMilliseconds = 500;
      pollfd ready = {.fd = socket_, .events = events};
      if (poll(&ready, 1, kMilliseconds) == 0) report_progress();
    });
  }

  template <class Exchange>
  std::invoke_result_t<Exchange, Channel&> talk(Exchange exchange) {
    const std::lock_guard lock(mutex_);
    try {
      if (!channel_) spec_ = answer<std::string>(channel_.emplace(open()));
      return exchange(*channel_);
    } catch (const ChannelBroken&) {
      if (!process_) throw Unavailable("the process that holds the reference has gone");
      const std::string end = process_->describe_end();
      throw Unavailable(
          fmt::format("the process that runs {} {}\n{}", source_, end, process_->take_output()));
    }
  }

  std::string source_;
  std::mutex mutex_;
  std::optional<Process> process_;
  int socket_ = -1;
  std::optional<Channel> channel_;
  std::string spec_;
};

// Python runs one thread at a time, so a reference that has a file gets a few processes.
class Reference : public Evaluator {
 public:
  explicit Reference(const std::string& source) {
    constexpr int kMostProcesses = 4;  // each holds a whole framework
    const int count = source.starts_with(kSocket) ? 1 : std::min(omp_get_max_threads(), kMostProcesses);
    for (int i = 0; i < count; ++i) connections_.emplace_back(source);
  }

  // For each input of whole numbers, what they lie below: a number, or the name of a size.
  std::map<std::string, std::string> bounds;
  Names logits;  // the gates that come before their sigmoid

  std::string spec() const { return connections_.front().spec(); }
  int runs_at_once() const override { return 16; }

  Tensors exact(const Call& call) const override {
    const Rounding none;
    return rounded(call, {&none, 1}, nullptr).at(0);
  }

  // A thread keeps to one process, which remembers the exact results that its noisy runs start from.
  std::vector<Tensors> rounded(const Call& call, std::span<const Rounding> runs,
                               double* peak) const override {
    static std::atomic<std::size_t> threads = 0;
    thread_local const std::size_t thread = threads++;
    return connections_[thread % connections_.size()].evaluate(call, runs, peak);
  }

 private:
  mutable std::deque<Connection> connections_;
};

Tensors draw_derived(const Call& call, const Draw& draw) {
  Tensors derived;
  const auto fill = [&](const std::string& name, Role role, const auto& convert) {
    const Field* field = call.find_field(name);
    if (field == nullptr) return;
    const Shape rows{call.size("B"), call.size("T"), field->heads(), element_count(field->sizes())};
    std::vector<double> values = draw(name, role, rows).values();
    std::ranges::transform(values, values.begin(), convert);
    derived[name] = Tensor(DType::fp64, field->shape, values);
  };
  const auto& reference = dynamic_cast<const Reference&>(*call.op().evaluator);

  // Each index is as likely as any other: the low digits of a normal value are uniform.
  constexpr double kLowDigits = 4096;
  for (const auto& [name, bound] : reference.bounds) {
    const auto count = static_cast<double>(call.op().has_axis(bound) ? call.size(bound) : std::stoll(bound));
    fill(name, Role::plain,
         [count](double x) { return std::floor(std::fmod(std::abs(x) * kLowDigits, 1) * count); });
  }

  // No logit gives a log decay of 0, so the largest is 16.
  constexpr double kWeakestGate = -1e-7;
  for (const std::string& name : reference.logits) {
    fill(name, Role::gate,
         [](double g) { return g - portable::log(1 - portable::exp(g < kWeakestGate ? g : kWeakestGate)); });
  }
  return derived;
}

OptionSpec read_option(const Json& json) {
  OptionSpec option{.name = json.at("name"), .kind = json.at("kind")};
  const auto spelled = [&](const std::string& text) {
    const bool as_it_is =
        text.empty() || option.kind == OptionKind::word || option.kind == OptionKind::integer;
    return as_it_is ? text : canonical_option(option, text);
  };
  if (json.at("parameter") != option.name) option.aliases.push_back(json.at("parameter"));
  if (json.at("usual_scale")) option.default_of = scale_option().default_of;
  option.default_text = spelled(json.at("default"));
  for (const Json& sample : json.at("samples")) option.samples.push_back(spelled(sample));
  return option;
}

Operator read_spec(const Json& json) {
  Operator op{.name = json.at("name"),
              .summary = "defined by a Python function",
              .wide_heads = json.at("wide_heads"),
              .has_backward = json.at("backward"),
              .quadratic = json.at("quadratic")};
  op.slow = json.at("loops");
  for (const Json& axis : json.at("sizes"))
    op.sizes.push_back(
        {axis.at("name"), "a size", axis.at("default"), axis.at("largest"), axis.at("choices")});
  for (const auto& [name, choices] : json.at("type_keys").items()) op.type_keys.push_back({name, choices});
  for (const Json& in : json.at("inputs")) {
    InputSpec& input = op.inputs.emplace_back(InputSpec{
        .name = in.at("name"), .axes = in.at("axes"), .role = in.at("role"), .type = in.at("type")});
    input.raw_when = in.at("raw_when");
    if (in.at("optional")) input.presence = Presence::usual;
    if (!in.at("neutral").is_null()) input.neutral = in.at("neutral").get<double>();
  }
  if (json.at("packs")) op.inputs.push_back(offsets_input());
  for (const Json& out : json.at("outputs")) {
    const bool usual = op.outputs.empty() || !out.at("resumes").get<std::string>().empty();
    op.outputs.push_back({.name = out.at("name"),
                          .axes = out.at("axes"),
                          .type = out.at("type"),
                          .when = out.at("when"),
                          .cotangent = usual ? Presence::usual : Presence::rare,
                          .causal = out.at("causal"),
                          .resumes = out.at("resumes"),
                          .linear_in = out.at("linear_in")});
  }
  for (const Json& option : json.at("options")) op.options.push_back(read_option(option));
  return op;
}

const Operator& add(const std::string& spec, std::shared_ptr<Reference> reference) {
  const Json json = Json::parse(spec);
  Operator op = read_spec(json);
  for (const Json& in : json.at("inputs")) {
    if (in.at("role") == "index") reference->bounds[in.at("name")] = in.at("below");
    if (in.at("role") == "decay_logit") reference->logits.push_back(in.at("name"));
  }
  if (!reference->bounds.empty() || !reference->logits.empty()) op.derive = draw_derived;
  if (!reference->logits.empty()) op.derived_from = {Role::gate};
  op.evaluator = std::move(reference);
  const Operator& added = stand_in(std::move(op));
  case_keys(added);  // refuses an option that is named like another key
  return added;
}

Json inherited() {
  const char* text = std::getenv(kVariable);
  return text == nullptr ? Json::array() : Json::parse(text);
}

// Returns whether `work` gave an answer.
bool reply(Channel& channel, const auto& work) try {
  auto answer = work();
  channel.send(Reply::ready, std::move(answer));
  return true;
} catch (const InputError& error) {
  channel.send(Reply::bad_input, error.problem(), error.cause(), error.fix());
  return false;
}

}  // namespace

const Operator& add_defined_operator(const std::string& spec, const std::string& source) {
  return add(spec, std::make_shared<Reference>(source));
}

const Operator& load_defined_operator(const std::string& source) {
  const auto reference = std::make_shared<Reference>(source);
  const std::string spec = reference->spec();
  Json all = inherited();
  all.push_back(Names{spec, source});
  setenv(kVariable, all.dump(-1, ' ', false, Json::error_handler_t::replace).c_str(), 1);
  return add(spec, reference);
}

void inherit_defined_operators() {
  for (const Json& pair : inherited()) add_defined_operator(pair.at(0), pair.at(1));
}

void serve_reference(int socket, const std::function<std::string()>& spec, const Evaluate& evaluate) try {
  Channel channel(socket);
  if (!reply(channel, spec)) return;
  while (true) {
    Tensors tensors;
    Options options;
    std::vector<Rounding> runs;
    bool wants_peak = false;
    channel(tensors, options, runs, wants_peak);
    double peak = 0;
    if (reply(channel, [&] { return evaluate(tensors, options, runs, wants_peak ? &peak : nullptr); }))
      channel.send(peak);
  }
} catch (const ChannelBroken&) {
  return;
}

void add_error_of_cancelling(uint64_t seed, uint64_t stream, std::span<const double> terms,
                             std::span<double> sums) {
  constexpr double kFp32Roundings = 0x1p-22;
  constexpr std::size_t kBlock = 512;
  std::array<double, kBlock> lost{}, jittered{};
  for (std::size_t begin = 0; begin < sums.size(); begin += kBlock) {
    const std::size_t count = std::min(kBlock, sums.size() - begin);
#pragma omp simd
    for (std::size_t i = 0; i < count; ++i)
      lost[i] = std::max(0.0, std::abs(terms[begin + i]) - std::abs(sums[begin + i]));
    apply_jitter<double>(kFp32Roundings, seed, {begin, stream}, {lost.data(), count}, jittered.data());
#pragma omp simd
    for (std::size_t i = 0; i < count; ++i) sums[begin + i] += jittered[i] - lost[i];
  }
}

}  // namespace fla_verify
