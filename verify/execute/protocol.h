// What the verifier and a worker say to each other.
//
//   verifier   name, WorkerSettings   Request::run, operator, tensors, options, RunSettings   Request::time
//   worker     ImplementationInfo     Run                                                     Timing
//
// Each answer is preceded by Reply::ready, and by any number of Reply::busy. In its place there may be
// Reply::bad_input and the three parts of an InputError, or Reply::unavailable or Reply::unfit_gpu and the
// reason.
#pragma once

#include "verify/execute/channel.h"
#include "verify/execute/implementation.h"
#include "verify/execute/kept_tensors.h"

namespace fla_verify {

// Set in a worker's environment.
constexpr const char* kWorkerVariable = "FLA_VERIFY_WORKER";

enum class Request : uint32_t { run, time };
enum class Reply : uint32_t { ready = 0x666c6172, busy, bad_input, unavailable, unfit_gpu };

// There is a GPU that the kernels are meant for, but this build of them cannot run on it.
class UnfitGpu : public Unavailable {
 public:
  explicit UnfitGpu(const std::string& reason) : Unavailable(reason) {}
};

// A call's tensors and its run, each with what this end of the socket has kept.
struct SentArguments {
  KeptTensors& kept;
  Tensors tensors;
};
struct SentRun {
  KeptTensors& kept;
  Run run;
};

inline void transfer(Channel& channel, Variant& v) { channel(v.op, v.name, v.limits, v.serving); }
inline void transfer(Channel& channel, MemoryFault& f) { channel(f.tensor, f.problem); }
inline void transfer(Channel& channel, RunSettings& s) {
  channel(s.variant, s.layout, s.fill, s.enlargement.batch, s.enlargement.groups, s.autotune);
}
inline void transfer(Channel& channel, CopyPlace& p) { channel(p.batch, p.group); }

inline void transfer(Channel& channel, WorkerSettings& s) {
  channel(s.index, s.threads, s.sanitizer, s.operators, s.declarations, s.timed);
}

inline void transfer(Channel& channel, ImplementationInfo& i) {
  channel(i.name, i.device, i.versions, i.variants, i.compiles_per_shape, i.allocates);
  channel(i.autotunes, i.enlarges, i.free_device_bytes);
}

inline void transfer(Channel& channel, SentArguments& a) { a.kept.transfer_arguments(channel, a.tensors); }

inline void transfer(Channel& channel, SentRun& sent) {
  Run& r = sent.run;
  channel(r.outcome, r.variant, r.message, r.printed, r.unwanted, r.declared, r.unimplemented);
  sent.kept.transfer_results(channel, r.variant, r.results);
  channel(r.omitted, r.missing, r.precision, r.deterministic, r.memory_faults, r.unused_results);
  channel(r.batch_invariant, r.configurations, r.other_configurations, r.furthest, r.furthest_places);
}

inline void transfer(Channel& channel, Timing& t) {
  channel(t.problem, t.milliseconds, t.repetitions, t.extra_bytes, t.copy_bytes_per_second);
}

}  // namespace fla_verify
