#include "verify/check/checker/prepared.h"

#include <omp.h>

#include "verify/cases/distinct.h"
#include "verify/check/checker/enlargement.h"
#include "verify/formats/conventions/translate.h"
#include "verify/judge/sample/sample.h"

namespace fla_verify {
namespace {

// On a thread that may use as many others as this one.
auto in_background(auto work) {
  return std::async(std::launch::async, [work = std::move(work), threads = omp_get_max_threads()] {
    omp_set_num_threads(threads);
    return work();
  });
}

}  // namespace

Prepared::Prepared(Case built, const CheckSettings& settings)
    : built_(std::move(built)),
      call_(expressible(build_call(built_, settings.gradients), settings.convention)) {
  if (!settings.oracle || !gains_by_sample(call_)) return;
  verdicts_ = in_background(
      [call = call_, later = candidates_.get_future().share()] { return judge_by_sample(call, later); });
}

std::future<std::vector<std::vector<TensorVerdict>>> Prepared::judge(std::vector<Candidate> candidates) {
  candidates_.set_value(std::move(candidates));
  return std::move(verdicts_);
}

// A larger case would gain little, and keep the user waiting for the news that the kernel did not load.
HeadStart::HeadStart(const Case& c, const CheckSettings& settings) {
  const Case built = delivery_of(c, {.enlarges = true}, settings.convention).built;
  if (elements_of(built) < kManyElements || elements_of(built) > 4 * kManyElements) return;
  prepared_ = in_background([built, settings] { return std::make_unique<Prepared>(built, settings); });
}

std::unique_ptr<Prepared> HeadStart::take(const Case& built) {
  std::unique_ptr<Prepared> prepared = prepared_.valid() ? prepared_.get() : nullptr;
  return prepared != nullptr && prepared->built() == built ? std::move(prepared) : nullptr;
}

}  // namespace fla_verify
