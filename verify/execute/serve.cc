#include "verify/execute/serve.h"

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
#include "verify/execute/process.h"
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
  const bool started_by_verifier = std::getenv(kWorkerVariable) != nullptr;
  if (!started_by_verifier) {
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

template <class Answer>
void reply(int socket, Answer answer, Reply kind = Reply::ready) {
  std::fflush(nullptr);
  const std::lock_guard lock(replying);
  Channel(socket, Channel::Direction::send)(kind, answer).flush();
}

void report_bad_input(int socket, const InputError& error) {
  reply(socket, BadInput{error.problem(), error.cause(), error.fix()}, Reply::bad_input);
}

Opening read_opening(int socket) {
  Opening opening;
  Channel(socket, Channel::Direction::receive)(opening);
  return opening;
}

// Tells the verifier why, if there is no kernel.
std::unique_ptr<Implementation> open_kernel(const KernelLoader& load) {
  const Opening opening = read_opening(verifier);
  try {
    return run_in_process(load(opening.name, opening.settings), opening.settings);
  } catch (const InputError& error) {
    report_bad_input(verifier, error);
  } catch (const Unavailable& error) {
    reply(verifier, Greeting{.unavailable = error.what()});
  }
  return nullptr;
}

// Ends by throwing ChannelBroken.
[[noreturn]] void answer_requests(int socket, Implementation& implementation) {
  reply(socket, Greeting{.info = implementation.info()});
  for (Channel requests(socket, Channel::Direction::receive);;) {
    Request request{};
    requests(request);
    if (request == Request::time) {
      reply(socket, implementation.time_last_run());
      continue;
    }
    RunRequest run;
    requests(run);
    const Call call(find_description(run.op), std::move(run.tensors), run.options);
    try {
      reply(socket, implementation.run(call, run.settings));
    } catch (const InputError& error) {
      report_bad_input(socket, error);
    }
  }
}

}  // namespace

void serve(const KernelLoader& load) {
  take_socket();
  std::thread(watch_verifier).detach();
  std::setvbuf(stdout, nullptr, _IONBF, 0);  // so that the last words before a crash arrive
  const rlimit no_core_files{};              // shrinking repeats a crash many times
  setrlimit(RLIMIT_CORE, &no_core_files);

  std::unique_ptr<Implementation> implementation;
  try {
    implementation = open_kernel(load);
    if (implementation != nullptr) answer_requests(verifier, *implementation);
  } catch (const ChannelBroken&) {
    end_process_group();
  }
  end_process_group();
}

void serve_in_place(int socket, Implementation& implementation) {
  try {
    read_opening(socket);
    answer_requests(socket, implementation);
  } catch (const ChannelBroken&) {
    return;
  }
}

void report_progress() {
  const std::lock_guard lock(replying);
  const Reply busy = Reply::busy;
  if (verifier >= 0) send(verifier, &busy, sizeof busy, MSG_NOSIGNAL);
}

}  // namespace fla_verify
