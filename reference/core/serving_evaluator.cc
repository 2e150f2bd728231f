#include "reference/core/serving_evaluator.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "reference/core/serving.h"

namespace fla_verify {
namespace {

using Tokens = std::vector<int64_t>;  // of one sequence, counted from its start

// A kernel may form the state after a draft from all the drafts before it at once, as a chunk. So a noisy
// state comes from a kept one that lies up to this many tokens back.
constexpr int64_t kDraftChunk = 16;

Precision state_precision(const Call& call) {
  if (call.default_precision() == Precision::fp64) return Precision::fp64;
  const Tensor* state = call.find(resumed_state(call.op()).resumes);
  return precision_of(declared_state_dtype(call).value_or(state != nullptr ? state->dtype() : DType::fp32));
}

std::span<double> values_of(Tensor& fp64) {
  return {reinterpret_cast<double*>(fp64.bytes().data()), static_cast<size_t>(fp64.size())};
}

// a + factor b
Tensor sum(const Tensor& a, double factor, const Tensor& b) {
  std::vector<double> values = a.values();
  std::ranges::transform(values, b.values(), values.begin(),
                         [&](double x, double y) { return x + factor * y; });
  return {DType::fp64, a.shape(), values};
}

// Hands out one sequence's states, and writes its other outputs, as it goes from token to token.
class Walk {
 public:
  Walk(const Call& call, const Sequence& sequence, const Rounding* rounding, double* peak, Tensors& results)
      : call_(call),
        sequence_(sequence),
        state_(resumed_state(call.op())),
        rounding_(rounding),
        peak_(peak),
        results_(results),
        parents_(parents_of(call, sequence)),
        is_tree_(call.holds(kParentTokens)),
        rounds_(rounding != nullptr && rounds_each_token(call, *rounding)),
        stream_(mix_bits(sequence.batch, sequence.begin)),
        options_(call.with_final_states().options()) {
    std::erase_if(options_, [&](const auto& option) { return call.op().find_option(option.first)->serving; });
    Shape shape{1};
    for (const std::string& axis : std::span(state_.axes).subspan(1)) shape.push_back(call.size(axis));
    Tensor& start = kept_[-1] = Tensor(DType::fp64, shape);
    if (const Tensor* given = call.find(state_.resumes); given != nullptr && !sequence.fresh)
      given->read(sequence.state * start.size(), values_of(start));
  }

  // `wanted` says, for some tokens, where the state after them goes.
  void run(const std::multimap<int64_t, std::pair<const Field*, int64_t>>& wanted) {
    const auto store = [&](int64_t token, const Tensor& state) {
      for (auto [entry, end] = wanted.equal_range(token); entry != end; ++entry) {
        const auto& [field, position] = entry->second;
        write(*field, position, state, 0, state.size());
      }
    };
    store(-1, kept_.at(-1));

    // Noise has a grid of its own, and the start must lie on it as it does on the real one.
    if (rounds_) kept_[-1] = rounded(kept_.at(-1), state_precision(call_));
    const int64_t last = sequence_.length() - 1;
    const bool by_token = is_tree_ || rounds_;
    if (!by_token && last >= 0) {
      Tokens all(sequence_.length());
      std::iota(all.begin(), all.end(), 0);
      const Tensors piece = evaluate(all, kept_.at(-1));
      write_outputs(piece, all, 0);
      store(last, piece.at(state_.name));
    }
    for (int64_t token = 0; token <= last; ++token) {
      if (by_token || (token < last && wanted.contains(token))) store(token, state_after(token, by_token));
    }
  }

 private:
  Tensor state_after(int64_t token, bool with_outputs) {
    Tokens path{token};
    while (!kept_.contains(parents_[path.back()])) path.push_back(parents_[path.back()]);
    std::ranges::reverse(path);
    const int64_t from = parents_[path.front()];
    Tensors piece = evaluate(path, kept_.at(from));

    // A kernel that rounds after each token may also read its outputs from the rounded state.
    const bool outputs_too = rounds_ && is_random(*rounding_) && call_.holds(kRoundEachToken);
    const Tensor unrounded = piece.at(state_.name);
    for (auto& [name, tensor] : piece) {
      if (name == state_.name ? rounds_ : outputs_too) tensor = rounded(tensor, state_precision(call_));
    }
    if (outputs_too) add_reading(token, sum(piece.at(state_.name), -1, unrounded), piece);
    if (with_outputs) write_outputs(piece, path, std::ssize(path) - 1);
    if (rounding_ == nullptr || rounds_ || std::ssize(path) >= kDraftChunk) {
      if (!is_tree_) kept_.erase(from);
      kept_[token] = piece.at(state_.name);
    }
    return piece.at(state_.name);
  }

  // Adds what the token reads from an error of the state, however small its own output is. That is its output
  // if it neither forgets nor writes.
  void add_reading(int64_t token, const Tensor& error, Tensors& piece) const {
    Tensors tensors = plain_tensors({token}, error);
    Options options = options_;
    for (const InputSpec& input : call_.op().inputs) {
      if (!tensors.contains(input.name) || input.role == Role::state) continue;
      const bool forgets = input.role == Role::gate || input.role == Role::step;
      if (forgets || std::ranges::count(state_.linear_in, input.name) > 0)
        tensors[input.name] = Tensor(tensors[input.name].dtype(), tensors[input.name].shape());
      if (input.role == Role::gate_rate || input.role == Role::gate_bias) tensors.erase(input.name);
    }
    std::erase_if(options,
                  [&](const auto& option) { return !call_.op().find_option(option.first)->needs.empty(); });
    const std::string& output = call_.op().outputs.front().name;
    const Tensors read = call_.op().evaluator->exact(Call(call_.op(), std::move(tensors), options));
    piece[output] = sum(piece.at(output), 1, read.at(output));
  }

  // Of the plain call on these tokens alone.
  Tensors plain_tensors(const Tokens& tokens, const Tensor& start) const {
    Tensors tensors{{state_.resumes, start}};
    for (const Field& field : call_.arguments()) {
      if (!is_floating(field.dtype) || field.per_sequence()) continue;
      tensors[field.name] = field.is_shared() ? call_.tensor(field.name) : tokens_of(field, tokens);
    }
    return tensors;
  }

  Tensors evaluate(const Tokens& tokens, const Tensor& start) {
    const Call piece(call_.op(), plain_tensors(tokens, start), options_);
    if (rounding_ == nullptr) return call_.op().evaluator->exact(piece);

    Rounding run = *rounding_;
    if (run.kind == Rounding::Kind::independent) run.seed = mix_bits(run.seed, ++stream_);
    double peak = 0;
    Tensors results =
        call_.op().evaluator->rounded(piece, std::span(&run, 1), peak_ != nullptr ? &peak : nullptr).at(0);
    if (peak_ != nullptr) *peak_ = std::max(*peak_, peak);
    return results;
  }

  Tensor tokens_of(const Field& field, Tokens tokens) const {
    for (int64_t& token : tokens) token += field.positions_of(sequence_).first;
    Shape shape = field.shape;
    shape.front() = 1;
    shape[field.axis("T")] = std::ssize(tokens);
    const Tensor& tensor = call_.tensor(field.name);
    return tensor.reshaped({field.positions(), tensor.size() / field.positions()})
        .take(0, tokens)
        .reshaped(shape);
  }

  Tensor rounded(const Tensor& tensor, Precision precision) {
    Tensor result(DType::fp64, tensor.shape());
    tensor.read(0, values_of(result));
    Rounding rounding = *rounding_;
    rounding.precision = precision;
    apply_rounding<double>(rounding, {.site = ~uint64_t{0}, .stream = ++stream_}, values_of(result),
                           values_of(result).data());
    return result;
  }

  // Of the piece's tokens from `first` on.
  void write_outputs(const Tensors& piece, const Tokens& tokens, int64_t first) {
    for (const Field& field : call_.results()) {
      if (field.holds_states()) continue;
      const Tensor& from = piece.at(field.name);
      const int64_t size = from.size() / std::ssize(tokens);
      for (int64_t i = first; i < std::ssize(tokens); ++i)
        write(field, field.positions_of(sequence_).first + tokens[i], from, i * size, size);
    }
  }

  // As in a plain call, noise rounds a stored state to the finer of its type and the precision.
  void write(const Field& field, int64_t position, const Tensor& from, int64_t first, int64_t size) {
    const bool noisy = field.holds_states() && rounding_ != nullptr && is_random(*rounding_);
    (noisy ? rounded(from, std::min(rounding_->precision, precision_of(field.dtype))) : from)
        .read(first, values_of(results_.at(field.name)).subspan(position * size, size));
  }

  const Call& call_;
  const Sequence& sequence_;
  const OutputSpec& state_;
  const Rounding* rounding_;
  double* peak_;
  Tensors& results_;
  Tokens parents_;
  bool is_tree_, rounds_;
  uint64_t stream_;  // of independent noise
  Options options_;
  std::map<int64_t, Tensor> kept_;  // states by the token that they follow
};

}  // namespace

// In a tree, a draft may start from its parent's state as that was stored.
bool rounds_each_token(const Call& call, const Rounding& rounding) {
  return call.serving() && (call.holds(kRoundEachToken) || call.holds(kParentTokens)) &&
         rounding.kind != Rounding::Kind::none && rounding.chunk <= kUsualChunk &&
         state_precision(call) > Precision::fp32;
}

Tensors evaluate_serving(const Call& call, const Rounding* rounding, double* peak) {
  Tensors results;
  std::vector<std::multimap<int64_t, std::pair<const Field*, int64_t>>> wanted(call.sequences().size());
  for (const Field& field : call.results()) {
    const bool is_pool = call.pooled() && !field.output->resumes.empty();
    results[field.name] =
        is_pool ? call.tensor(field.output->resumes).cast(DType::fp64) : Tensor(DType::fp64, field.shape);
    if (!field.holds_states()) continue;
    for (const StateStore& store : state_stores(call, field))
      wanted[store.sequence].emplace(store.token, std::pair(&field, store.position));
  }
  for (size_t n = 0; n < wanted.size(); ++n) {
    if (call.sequences()[n].state >= 0)
      Walk(call, call.sequences()[n], rounding, peak, results).run(wanted[n]);
  }
  return results;
}

}  // namespace fla_verify
