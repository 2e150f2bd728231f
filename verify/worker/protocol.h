// What the verifier and a worker say to each other.
//
//   verifier   Opening                 Request, RunRequest         Request
//   worker              Greeting                             Run            Timing
//
// Each answer is preceded by Reply::ready, and by any number of Reply::busy.
#pragma once

#include "verify/worker/channel.h"
#include "verify/worker/implementation.h"

namespace fla_verify {

enum class Request : uint32_t { run, time };
enum class Reply : uint32_t { ready = 0x666c6172, busy };

struct Opening {
  std::string name;
  WorkerSettings settings;
};

struct Greeting {
  enum class Kind { ready, input_error, unavailable };

  Kind kind = Kind::ready;
  ImplementationInfo info;
  std::string problem, cause, fix;
};

struct RunRequest {
  std::string op;
  Tensors tensors;
  Options options;
  RunSettings settings;
};

inline void transfer(Channel& channel, Variant& v) { channel(v.op, v.name); }
inline void transfer(Channel& channel, MemoryFault& f) { channel(f.tensor, f.problem); }

inline void transfer(Channel& channel, Opening& o) {
  channel(o.name, o.settings.index, o.settings.threads, o.settings.sanitizer, o.settings.operators,
          o.settings.timed);
}

inline void transfer(Channel& channel, Greeting& g) {
  channel(g.kind, g.problem, g.cause, g.fix);
  channel(g.info.name, g.info.device, g.info.versions, g.info.variants, g.info.compiles_per_shape);
}

inline void transfer(Channel& channel, RunRequest& r) {
  channel(r.op, r.tensors, r.options, r.settings.variant, r.settings.layout, r.settings.fill);
}

inline void transfer(Channel& channel, Run& r) {
  channel(r.outcome, r.variant, r.message, r.printed, r.unwanted, r.results, r.omitted, r.precision,
          r.deterministic, r.memory_faults, r.unused_results);
}

inline void transfer(Channel& channel, Timing& t) {
  channel(t.problem, t.milliseconds, t.repetitions, t.extra_bytes, t.copy_bytes_per_second);
}

}  // namespace fla_verify
