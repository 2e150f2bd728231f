// What the verifier and a worker say to each other.
//
//   verifier   Opening                 Request, RunRequest         Request
//   worker              Greeting                             Run            Timing
//
// Each answer is preceded by Reply::ready, and by any number of Reply::busy. In place of a Greeting or
// a Run there may be Reply::bad_input and a BadInput.
#pragma once

#include "reference/tensor/error.h"
#include "verify/execute/channel.h"
#include "verify/execute/implementation.h"

namespace fla_verify {

enum class Request : uint32_t { run, time };
enum class Reply : uint32_t { ready = 0x666c6172, busy, bad_input };

struct Opening {
  std::string name;
  WorkerSettings settings;
};

struct Greeting {
  ImplementationInfo info;
  std::string unavailable;  // why there is no kernel, if there is none
};

// The parts of an InputError.
struct BadInput {
  std::string problem, cause, fix;
};

struct RunRequest {
  std::string op;
  Tensors tensors;
  Options options;
  RunSettings settings;
};

inline void transfer(Channel& channel, Variant& v) { channel(v.op, v.name, v.limits); }
inline void transfer(Channel& channel, BadInput& b) { channel(b.problem, b.cause, b.fix); }
inline void transfer(Channel& channel, MemoryFault& f) { channel(f.tensor, f.problem); }

inline void transfer(Channel& channel, Opening& o) {
  channel(o.name, o.settings.index, o.settings.threads, o.settings.sanitizer, o.settings.operators,
          o.settings.declarations, o.settings.timed);
}

inline void transfer(Channel& channel, Greeting& g) {
  channel(g.unavailable);
  channel(g.info.name, g.info.device, g.info.versions, g.info.variants, g.info.compiles_per_shape,
          g.info.allocates);
}

inline void transfer(Channel& channel, RunRequest& r) {
  channel(r.op, r.tensors, r.options, r.settings.variant, r.settings.layout, r.settings.fill);
}

inline void transfer(Channel& channel, Run& r) {
  channel(r.outcome, r.variant, r.message, r.printed, r.unwanted, r.declared, r.unimplemented);
  channel(r.results, r.omitted, r.missing, r.precision, r.deterministic, r.memory_faults, r.unused_results);
}

inline void transfer(Channel& channel, Timing& t) {
  channel(t.problem, t.milliseconds, t.repetitions, t.extra_bytes, t.copy_bytes_per_second);
}

// Receives what follows `reply`. Throws InputError for a BadInput.
template <class Answer>
void receive_answer(Channel& channel, Reply reply, Answer& answer) {
  if (reply == Reply::bad_input) {
    BadInput bad;
    channel(bad);
    throw InputError(bad.problem, bad.cause, bad.fix);
  }
  if (reply != Reply::ready) throw ChannelBroken("a garbled message");
  channel(answer);
}

}  // namespace fla_verify
