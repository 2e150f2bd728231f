#include "verify/execute/process.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <fmt/format.h>
#include <poll.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstring>
#include <ctime>
#include <fstream>
#include <utility>

#include "verify/execute/implementation.h"

namespace fla_verify {
namespace {

constexpr std::size_t kKeptOutput = 64 << 10;
constexpr int kTickMilliseconds = 50;

std::vector<std::string> merged_environment(const std::map<std::string, std::string>& changes) {
  std::vector<std::string> entries;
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
  if (launch.captured) posix_spawn_file_actions_adddup2(&files, output, STDOUT_FILENO);
  if (launch.captured) posix_spawn_file_actions_adddup2(&files, output, STDERR_FILENO);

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
std::optional<siginfo_t> end_of(pid_t id) {
  siginfo_t status{};
  const bool running = waitid(P_PID, id, &status, WEXITED | WNOHANG | WNOWAIT) == 0 && status.si_pid == 0;
  return running ? std::nullopt : std::optional(status);
}

std::string signal_name(int number) {
  static const std::map<int, const char*> names = {
      {SIGSEGV, "SIGSEGV (an invalid memory access)"},     {SIGBUS, "SIGBUS (an invalid memory access)"},
      {SIGABRT, "SIGABRT (abort, or a failed assertion)"}, {SIGFPE, "SIGFPE (an arithmetic error)"},
      {SIGILL, "SIGILL (an illegal instruction)"},         {SIGKILL, "SIGKILL (perhaps for lack of memory)"}};
  return names.contains(number) ? names.at(number) : fmt::format("signal {}", number);
}

Seconds processor_time(pid_t process) {
  clockid_t clock{};
  timespec time{};
  if (clock_getcpuclockid(process, &clock) != 0 || clock_gettime(clock, &time) != 0) {
    return std::chrono::steady_clock::now().time_since_epoch();
  }
  return Seconds(static_cast<double>(time.tv_sec) + 1e-9 * static_cast<double>(time.tv_nsec));
}

// Whether a thread is runnable or waits for the disk.
bool wants_to_run(pid_t process) {
  std::error_code error;
  std::filesystem::directory_iterator thread("/proc/" + std::to_string(process) + "/task", error), end;
  for (; !error && thread != end; thread.increment(error)) {
    std::string status;
    std::getline(std::ifstream(thread->path() / "stat"), status);
    const std::size_t state = status.rfind(')') + 2;
    if (state < status.size() && (status[state] == 'R' || status[state] == 'D')) return true;
  }
  return false;
}

}  // namespace

Deadline::Deadline(pid_t process, Seconds limit) : process_(process), limit_(limit) { restart(); }

void Deadline::restart() {
  start_ = last_look_ = std::chrono::steady_clock::now();
  charged_ = Seconds(0);
  last_processor_time_ = processor_time(process_);
}

bool Deadline::passed() {
  constexpr Seconds kBetweenLooks(0.05);
  constexpr int kWorstSlowdown = 40;
  const auto now = std::chrono::steady_clock::now();
  const Seconds elapsed = now - last_look_;
  if (elapsed < kBetweenLooks) return false;

  // A long gap means that this process was stopped or starved itself, and saw nothing of the other.
  const Seconds used = processor_time(process_), observed = std::min(elapsed, 4 * kBetweenLooks);
  charged_ +=
      wants_to_run(process_) ? std::clamp(used - last_processor_time_, Seconds(0), observed) : observed;
  start_ += std::chrono::duration_cast<std::chrono::steady_clock::duration>(elapsed - observed);
  last_look_ = now;
  last_processor_time_ = used;
  return charged_ > limit_ || now - start_ > kWorstSlowdown * limit_;
}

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

bool Process::ended() const { return end_of(id_).has_value(); }

Channel Process::channel(Deadline* deadline, const std::function<bool()>& abandon) {
  return Channel(socket_, [=, this](short events) { wait_for(events, deadline, abandon); });
}

std::optional<int> Process::wait(const std::function<bool()>& stop) {
  for (; !ended(); usleep(1000 * kTickMilliseconds)) {
    if (stop()) shutdown(socket_, SHUT_RDWR);
  }
  const siginfo_t status = *end_of(id_);
  return status.si_code == CLD_EXITED ? std::optional(status.si_status) : std::nullopt;
}

void Process::wait_for(short events, Deadline* deadline, const std::function<bool()>& abandon) {
  while (true) {
    std::array<pollfd, 2> watched = {{{.fd = socket_, .events = events}, {.fd = output_, .events = POLLIN}}};
    const bool was_ended = ended();  // a child of its own may still hold the socket open
    poll(watched.data(), watched.size(), was_ended ? 0 : kTickMilliseconds);
    if (watched[1].revents != 0) read_output();
    if (watched[0].revents != 0) return;
    if (was_ended) throw ChannelBroken("a closed connection");
    if (abandon && abandon()) throw Abandoned();
    if (deadline != nullptr && deadline->passed()) throw TimedOut();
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
  for (Deadline patience(id_, Seconds(2)); !ended(); usleep(500)) {
    read_output();
    if (patience.passed())
      return "stopped answering; the kernel may have damaged its memory or closed its files";
  }
  const siginfo_t status = *end_of(id_);
  if (status.si_pid == 0) return "ended";  // the host program ignores SIGCHLD
  if (status.si_code == CLD_EXITED) return fmt::format("exited with status {}", status.si_status);
  return "was killed by " + signal_name(status.si_status);
}

}  // namespace fla_verify
