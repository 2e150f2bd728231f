#include "verify/execute/process.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <poll.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstring>
#include <utility>

#include "verify/execute/channel.h"
#include "verify/execute/implementation.h"

namespace fla_verify {
namespace {

constexpr std::size_t kKeptOutput = 64 << 10;
constexpr int kTickMilliseconds = 50;

std::vector<std::string> merged_environment(const std::map<std::string, std::string>& changes) {
  std::vector<std::string> entries = {std::string(kWorkerVariable) + "=1"};
  for (char** entry = environ; *entry != nullptr; ++entry) {
    if (!changes.contains(std::string(*entry, std::strcspn(*entry, "=")))) entries.emplace_back(*entry);
  }
  for (const auto& [name, value] : changes) entries.push_back(name + "=" + value);
  return entries;
}

std::vector<char*> pointers_to(std::vector<std::string>& strings) {
  std::vector<char*> pointers(strings.size() + 1, nullptr);
  for (std::size_t i = 0; i < strings.size(); ++i) pointers[i] = strings[i].data();
  return pointers;
}

// Returns an error number. In its own group the child does not get the terminal's Ctrl-C.
int spawn(const Launch& launch, int input, int output, pid_t& id) {
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_adddup2(&files, input, STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&files, output, STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&files, output, STDERR_FILENO);

  sigset_t none, all;
  sigemptyset(&none);
  sigfillset(&all);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setsigmask(&attributes, &none);
  posix_spawnattr_setsigdefault(&attributes, &all);
  posix_spawnattr_setflags(&attributes,
                           POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);

  std::vector<std::string> command = launch.command, environment = merged_environment(launch.environment);
  const int error = posix_spawnp(&id, command[0].c_str(), &files, &attributes, pointers_to(command).data(),
                                 pointers_to(environment).data());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&files);
  return error;
}

// The child is left unreaped, which keeps its number from being given to another process group.
bool has_exited(pid_t id, siginfo_t& status) {
  status = {};
  return waitid(P_PID, id, &status, WEXITED | WNOHANG | WNOWAIT) != 0 || status.si_pid != 0;
}

std::string signal_name(int number) {
  static const std::map<int, const char*> names = {
      {SIGSEGV, "SIGSEGV (an invalid memory access)"},     {SIGBUS, "SIGBUS (an invalid memory access)"},
      {SIGABRT, "SIGABRT (abort, or a failed assertion)"}, {SIGFPE, "SIGFPE (an arithmetic error)"},
      {SIGILL, "SIGILL (an illegal instruction)"},         {SIGKILL, "SIGKILL (perhaps for lack of memory)"}};
  return names.contains(number) ? names.at(number) : fmt::format("signal {}", number);
}

}  // namespace

Process::Process(const Launch& launch) {
  std::array<int, 2> sockets = {-1, -1}, pipe = {-1, -1};
  const bool connected = socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, sockets.data()) == 0 &&
                         pipe2(pipe.data(), O_CLOEXEC) == 0;
  const int buffer_bytes = 4 << 20;
  const int error = connected ? spawn(launch, sockets[1], pipe[1], id_) : errno;
  for (const int end : sockets) setsockopt(end, SOL_SOCKET, SO_SNDBUF, &buffer_bytes, sizeof buffer_bytes);
  close(sockets[1]);
  close(pipe[1]);
  socket_ = sockets[0];
  output_ = pipe[0];
  if (error != 0) {
    close(socket_);
    close(output_);
    throw Unavailable(fmt::format("cannot start {}: {}", launch.command[0], std::strerror(error)));
  }
  fcntl(output_, F_SETFL, O_NONBLOCK);
}

Process::~Process() {
  kill(-id_, SIGKILL);
  close(socket_);
  close(output_);
  while (waitpid(id_, nullptr, 0) < 0 && errno == EINTR) continue;
}

bool Process::ended() const {
  siginfo_t status;
  return has_exited(id_, status);
}

void Process::wait_for(short events, Deadline& deadline, const std::function<bool()>& abandon) {
  while (true) {
    std::array<pollfd, 2> watched = {{{.fd = socket_, .events = events}, {.fd = output_, .events = POLLIN}}};
    const bool was_ended = ended();  // a child of its own may still hold the socket open
    poll(watched.data(), watched.size(), was_ended ? 0 : kTickMilliseconds);
    if (watched[1].revents != 0) read_output();
    if (watched[0].revents != 0) return;
    if (was_ended) throw ChannelBroken("a closed connection");
    if (abandon && abandon()) throw Abandoned();
    if (deadline.passed()) throw TimedOut();
  }
}

bool Process::read_output() {
  std::array<char, kKeptOutput> chunk;
  const ssize_t count = read(output_, chunk.data(), chunk.size());
  if (count == 0) close(std::exchange(output_, -1));
  if (count <= 0) return false;
  printed_.append(chunk.data(), count);
  if (printed_.size() > kKeptOutput) printed_.erase(0, printed_.size() - kKeptOutput);
  return true;
}

std::string Process::take_output(Seconds quiet) {
  constexpr int kMostReads = 1000;  // it may never stop printing
  pollfd watched = {.fd = output_, .events = POLLIN};
  const int milliseconds = static_cast<int>(quiet.count() * 1000);
  for (int i = 0; i < kMostReads && poll(&watched, 1, milliseconds) > 0 && read_output();) ++i;
  return std::exchange(printed_, {});
}

std::string Process::describe_end() {
  siginfo_t status;
  for (Deadline patience(id_, Seconds(2)); !has_exited(id_, status); usleep(500)) {
    read_output();
    if (patience.passed())
      return "stopped answering; the kernel may have damaged its memory or closed its files";
  }
  if (status.si_pid == 0) return "ended";  // the host program ignores SIGCHLD
  if (status.si_code == CLD_EXITED) return fmt::format("exited with status {}", status.si_status);
  return "was killed by " + signal_name(status.si_status);
}

}  // namespace fla_verify
