#include <fcntl.h>
#include <poll.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <thread>

#include "reference/tensor/error.h"
#include "verify/execute/kernel.h"
#include "verify/execute/protocol.h"
#include "verify/formats/conventions/descriptions.h"

namespace fla_verify {
namespace {

int verifier = -1;
std::mutex replying;

[[noreturn]] void end_process_group() {
  kill(0, SIGKILL);
  _exit(1);
}

// Moves the socket out of the kernel's way, and leaves it an empty standard input.
void take_socket() {
  if (std::getenv(kWorkerVariable) == nullptr) {
    throw InputError("`worker` was started by hand", "it is the process that other commands run a kernel in",
                     "use `fla-verify check` or `fla-verify fuzz`");
  }
  unsetenv(kWorkerVariable);
  verifier = fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 3);
  const int nothing = open("/dev/null", O_RDONLY | O_CLOEXEC);
  dup2(nothing, STDIN_FILENO);
  close(nothing);
}

// The socket closes when the verifier's process ends, however it ends. PR_SET_PDEATHSIG would not do: it
// fires when the thread that started the worker ends.
void watch_verifier() {
  pollfd closed = {.fd = verifier, .events = POLLRDHUP};
  while (poll(&closed, 1, -1) <= 0) continue;
  end_process_group();
}

template <class... Parts>
void reply(int socket, Reply kind, Parts... parts) {
  std::fflush(nullptr);
  const std::lock_guard lock(replying);
  Channel(socket).send(kind, std::move(parts)...);
}

// Replies with what `work` returns, or with why it could not.
void answer(int socket, const auto& work) try {
  reply(socket, Reply::ready, work());
} catch (const InputError& error) {
  reply(socket, Reply::bad_input, error.problem(), error.cause(), error.fix());
} catch (const UnfitGpu& error) {
  reply(socket, Reply::unfit_gpu, std::string(error.what()));
} catch (const Unavailable& error) {
  reply(socket, Reply::unavailable, std::string(error.what()));
}

// Returns when the verifier has gone, or has been told that `open` gave no kernel.
void answer_requests(int socket, const auto& open) try {
  Channel requests(socket);
  const auto name = requests.receive<std::string>();
  Implementation* kernel = nullptr;
  answer(socket, [&] { return (kernel = open(name, requests.receive<WorkerSettings>()))->info(); });
  KeptTensors kept;
  while (kernel != nullptr) {
    if (requests.receive<Request>() == Request::time) {
      reply(socket, Reply::ready, kernel->time_last_run());
      continue;
    }
    const Operator& op = find_description(requests.receive<std::string>());
    SentArguments arguments{kept};
    requests(arguments);
    const Call call(op, std::move(arguments.tensors), requests.receive<Options>());
    answer(socket, [&] { return SentRun{kept, kernel->run(call, requests.receive<RunSettings>())}; });
  }
} catch (const ChannelBroken&) {
  return;
}

}  // namespace

void serve(const KernelLoader& load) {
  take_socket();
  std::thread(watch_verifier).detach();
  std::setvbuf(stdout, nullptr, _IONBF, 0);  // so that the last words before a crash arrive
  const rlimit no_core_files{};              // shrinking repeats a crash many times
  setrlimit(RLIMIT_CORE, &no_core_files);

  // It is never destroyed: the process ends first.
  std::unique_ptr<Implementation> implementation;
  answer_requests(verifier, [&](const std::string& name, const WorkerSettings& settings) {
    return (implementation = run_in_process(load(name, settings), settings)).get();
  });
  end_process_group();
}

void serve_in_place(int socket, Implementation& implementation) {
  answer_requests(socket, [&](const std::string&, const WorkerSettings&) { return &implementation; });
}

void report_progress() {
  const std::lock_guard lock(replying);
  const Reply busy = Reply::busy;
  if (verifier >= 0) send(verifier, &busy, sizeof busy, MSG_NOSIGNAL);
}

}  // namespace fla_verify
