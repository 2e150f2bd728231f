#include "verify/execute/worker.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cmath>
#include <csignal>
#include <sstream>
#include <thread>

#include "reference/core/evaluate.h"
#include "reference/tensor/error.h"
#include "verify/cases/case.h"
#include "verify/execute/device/gpu.h"
#include "verify/execute/kernel.h"
#include "verify/execute/reference_plugins.h"
#include "verify/testing/paths.h"

namespace fla_verify {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::EndsWith;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::ThrowsMessage;
using Outcome = Run::Outcome;
using Result = fla_verify::Run;  // GoogleTest has a Run of its own

std::string plugin_path() { return testing::build_dir() / "tests/libmisbehaving_plugin.so"; }

Call call_of(const std::string& keys, bool gradients = false) {
  return build_call(Case::parse("gated_delta_rule H=2 HV=4 K=6 V=5 dtype=fp32 " + keys), gradients);
}

Result provoke(const std::string& variant, Layout layout = Layout::dense, Fill fill = Fill::nan) {
  static const auto plugin = open_implementation(plugin_path(), {.threads = 1});
  return plugin->run(call_of("B=1 T=9", true), {variant, layout, fill});
}

std::string faults_of(const Result& run) {
  std::string text;
  for (const MemoryFault& fault : run.memory_faults) text += fault.tensor + ": " + fault.problem + ";";
  return text;
}

void expect_oracle(const Call& call, const Result& run) {
  ASSERT_EQ(run.outcome, Outcome::ok) << run.message;
  EXPECT_EQ(faults_of(run), "");
  const Tensors exact = evaluate_oracle(call);
  for (const Field& field : call.results()) {
    EXPECT_TRUE(run.results.at(field.name).identical(exact.at(field.name).cast(field.dtype))) << field.name;
  }
}

// A killed orphan stays a zombie until something reaps it.
bool ends_soon(pid_t id) {
  for (int attempt = 0; attempt < 3000; ++attempt, usleep(10'000)) {
    std::string status;
    std::getline(std::ifstream("/proc/" + std::to_string(id) + "/stat"), status);
    if (status.empty() || status.find(") Z") != std::string::npos) return true;
  }
  return false;
}

TEST(Worker, AnswersALargeCallGroupByGroupAndThenASmallOne) {
  const auto oracle = open_implementation("oracle", {.threads = 2});
  for (const char* keys : {"B=4 T=2 H=16 HV=32 K=256 V=256", "T=3"}) {
    const Call call = build_call(Case::parse(std::string("gla ") + keys));
    expect_oracle(call, oracle->run(call, {.layout = Layout::head_first}));
  }
}

TEST(Worker, SendsALargeTensorAgainOnlyIfItsBitsChanged) {
  const auto oracle = open_implementation("oracle", {.threads = 2});
  const Call call = build_call(Case::parse("gla B=4 T=1 H=8 K=256 V=256"), false);  // its states have 8 MiB
  const auto final_state = [&](const Call& some) { return oracle->run(some, {}).results.at("final_state"); };
  const Tensor first = final_state(call);
  final_state(call_of("T=3"));
  EXPECT_EQ(final_state(call).bytes().data(), first.bytes().data());

  Tensor state = call.tensor("initial_state").clone();
  state.set(state.size() - 1, 100);
  const Call changed = call.with({{"initial_state", state}});
  expect_oracle(changed, oracle->run(changed, {}));
  const Call other_keys = changed.with({{"k", call.tensor("q")}});
  expect_oracle(other_keys, oracle->run(other_keys, {}));
  oracle->restart();
  EXPECT_TRUE(final_state(call).identical(first));
}

TEST(Worker, GivesTheSameResultsInEveryLayout) {
  const auto oracle = open_implementation("oracle", {.threads = 1});
  for (const char* keys : {"B=3 T=7", "B=1 T=1", "lengths=3,0,9"}) {
    const Call call = call_of(keys, true);
    for (const LayoutInfo& layout : layouts()) {
      SCOPED_TRACE(keys + (" " + layout.name));
      expect_oracle(call, oracle->run(call, {.layout = layout.layout}));
    }
  }
}

TEST(Worker, UpdatesAPoolInPlace) {
  const Call plain = call_of("B=2 T=3");
  const Tensor pool = Tensor(DType::fp32, {3, 4, 6, 5}, std::vector<double>(360, 0.5));
  const Call call =
      plain.with({{"initial_state", pool}, {"state_indices", Tensor(DType::int32, {2}, {{2, 0}})}});
  const auto oracle = open_implementation("oracle", {.threads = 1});
  for (const Layout layout : {Layout::dense, Layout::fused, Layout::far}) {
    expect_oracle(call, oracle->run(call, {.layout = layout}));
  }
}

TEST(Worker, PassesOnWhatThePlanDeclares) {
  const Result refused = provoke("refuse"), partial = provoke("omit");
  EXPECT_EQ(refused.outcome, Outcome::unsupported);
  EXPECT_EQ(refused.message, "T is above 4");
  EXPECT_THAT(partial.omitted, ElementsAre("dbeta", "dk"));
  EXPECT_FALSE(partial.results.contains("dk"));
  EXPECT_EQ(partial.precision, Precision::tf32);
  EXPECT_EQ(provoke("absent").outcome, Outcome::unsupported);
}

TEST(Worker, ListsTheGradientsOfAForwardOnlyPluginAsOmitted) {
  FlaPlugin plugin = *oracle_plugin();
  plugin.backward = nullptr;
  const Result run = run_in_process(plugin_kernel(&plugin, "forward"))->run(call_of("T=3", true), {});
  EXPECT_TRUE(run.results.contains("o"));
  EXPECT_THAT(run.omitted, ::testing::IsSupersetOf({"dq", "dk", "dv"}));
}

TEST(Worker, NamesEachWayOfFailingAndGoesOn) {
  const std::vector<std::tuple<std::string, Outcome, std::string>> endings = {
      {"segfault", Outcome::crash, "SIGSEGV"},
      {"exit", Outcome::crash, "exited with status 7"},
      {"error", Outcome::error, "forward failed: the launch failed"},
      {"throw", Outcome::error, "out of ideas"}};
  for (const auto& [variant, outcome, message] : endings) {
    const Result run = provoke(variant);
    EXPECT_EQ(run.outcome, outcome) << variant;
    EXPECT_THAT(run.message, HasSubstr(message));
    expect_oracle(call_of("B=1 T=9", true), provoke("honest"));
  }
}

TEST(Worker, KeepsTheEndOfWhatWasPrinted) {
  const Result run = provoke("print");
  EXPECT_EQ(run.outcome, Outcome::ok);
  EXPECT_THAT(run.printed, EndsWith("out\nerr\n"));
  EXPECT_LT(run.printed.size(), 5000);
  EXPECT_THAT(provoke("honest").printed, IsEmpty());
  EXPECT_EQ(provoke("segfault").printed, "last words\n");
}

TEST(Worker, EndsAHangAndTheKernelsChildren) {
  const auto plugin = open_implementation(plugin_path(), {.timeout = Seconds(0.5), .threads = 1});
  EXPECT_EQ(plugin->run(call_of("T=9"), {"spin"}).outcome, Outcome::timeout);
  const Result run = plugin->run(call_of("T=9"), {"sleep"});
  EXPECT_EQ(run.outcome, Outcome::timeout);
  pid_t worker = 0, child = 0;
  ASSERT_TRUE(std::istringstream(run.printed) >> worker >> child);
  EXPECT_TRUE(ends_soon(worker));
  EXPECT_TRUE(ends_soon(child));
  EXPECT_EQ(plugin->run(call_of("T=2"), {"sleep"}).outcome, Outcome::ok);
}

TEST(Worker, FindsStrayWrites) {
  EXPECT_EQ(faults_of(provoke("overwrite")), "o: 3 elements were written past its end;");
  EXPECT_EQ(faults_of(provoke("underwrite", Layout::offset)), "o: 1 element was written before its start;");
  EXPECT_EQ(faults_of(provoke("write-gap", Layout::padded)), "o: 1 element was written between its rows;");
  EXPECT_EQ(faults_of(provoke("overwrite", Layout::far)), "o: 3 elements were written between its rows;");
  EXPECT_THAT(faults_of(provoke("change-input", Layout::far)), HasSubstr("k: 1 of its elements changed"));
  EXPECT_EQ(faults_of(provoke("overrun-workspace")), "workspace: 1 byte was written past its end;");
  EXPECT_EQ(faults_of(provoke("change-input")), "k: 1 of its elements changed, although it is an input;");
  EXPECT_THAT(faults_of(provoke("change-output")), HasSubstr("o: 1 of its elements changed"));
}

TEST(Worker, FeedsAStrayReadTheFill) {
  EXPECT_TRUE(std::isnan(provoke("overread", Layout::dense, Fill::nan).results.at("o").get(0)));
  EXPECT_GT(provoke("overread", Layout::dense, Fill::huge).results.at("o").get(0), 1e36);
  EXPECT_EQ(provoke("overread", Layout::dense, Fill::zero).results.at("o").get(0), 0);
}

TEST(Worker, CrashesOnAWrappedOffsetOnlyWhenFar) {
  EXPECT_EQ(provoke("wrap", Layout::dense).outcome, Outcome::ok);
  EXPECT_EQ(provoke("wrap", Layout::far).outcome, Outcome::crash);
}

TEST(Worker, KeepsTheSavedBufferButNotTheWorkspace) {
  EXPECT_EQ(provoke("keep-workspace").printed, "255 5\n");
}

TEST(Worker, ReusesAddressesUntilRestarted) {
  const auto plugin = open_implementation(plugin_path() + ":identify", {.threads = 1});
  const std::string first = plugin->run(call_of("T=9"), {}).printed;
  EXPECT_EQ(plugin->run(call_of("T=30"), {}).printed, first);
  plugin->restart();
  EXPECT_NE(std::stoi(plugin->run(call_of("T=9"), {}).printed), std::stoi(first));
  EXPECT_TRUE(ends_soon(std::stoi(first)));
}

TEST(Worker, OutlivesTheThreadThatStartedIt) {
  std::unique_ptr<Implementation> plugin;
  std::string first;
  std::thread([&] {
    plugin = open_implementation(plugin_path() + ":identify", {.threads = 1});
    first = plugin->run(call_of("T=9"), {}).printed;
  }).join();
  EXPECT_EQ(plugin->run(call_of("T=9"), {}).printed, first);
}

[[noreturn]] void be_killed_during_a_hang(const std::string& note) {
  const auto plugin = open_implementation(plugin_path(), {.timeout = Seconds(600), .threads = 1});
  std::ofstream(note) << plugin->run(call_of("T=9"), {"identify"}).printed;
  alarm(1);
  plugin->run(call_of("T=9"), {"sleep"});
  std::abort();
}

TEST(WorkerDeathTest, DiesWithTheVerifier) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const std::string note = testing::build_dir() / "tests/orphaned-worker.txt";
  EXPECT_EXIT(be_killed_during_a_hang(note), ::testing::KilledBySignal(SIGALRM), "");
  pid_t worker = 0;
  ASSERT_TRUE(std::ifstream(note) >> worker);
  EXPECT_TRUE(ends_soon(worker));
  std::filesystem::remove(note);
}

TEST(Worker, RunsBesideOthers) {
  const Call call = call_of("T=9");
  std::vector<std::jthread> threads(3);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      const auto plugin = open_implementation(plugin_path(), {.threads = 1});
      for (int round = 0; round < 3; ++round) {
        EXPECT_EQ(plugin->run(call, {"exit"}).outcome, Outcome::crash);
        expect_oracle(call, plugin->run(call, {"honest"}));
      }
    });
  }
}

TEST(Worker, TimesOnlyARunThatSucceeded) {
  const auto plugin = open_implementation(plugin_path(), {.threads = 1});
  plugin->run(call_of("B=1 T=9"), {"error"});
  EXPECT_THAT(plugin->time_last_run().problem, HasSubstr("did not succeed"));
  plugin->run(call_of("B=1 T=9"), {"honest"});
  const Timing timing = plugin->time_last_run();
  EXPECT_EQ(timing.problem, "");
  EXPECT_GE(timing.repetitions, 3);
  EXPECT_EQ(timing.extra_bytes, 4 * (9 * 4 * 5 + 4 * 6 * 5) + 100 + 8);  // o, final_state, workspace, saved
}

TEST(Names, SayWhatIsWrong) {
  const auto opening = [](const std::string& name) { return [name] { open_implementation(name); }; };
  EXPECT_THAT(opening("cpuu"), ThrowsMessage<InputError>(HasSubstr("did you mean 'cpu'")));
  EXPECT_THAT(opening("missing.so"), ThrowsMessage<InputError>(HasSubstr("no such file")));
  EXPECT_THAT(opening(plugin_path() + ":honst"),
              ThrowsMessage<InputError>(HasSubstr("did you mean 'honest'")));
  EXPECT_THAT(opening(testing::build_dir() / "lib/libfla_reference.so"),
              ThrowsMessage<InputError>(HasSubstr("does not export fla_plugin_entry")));
}

TEST(Names, RefuseAPluginFromALaterRelease) {
  FlaPlugin plugin = *oracle_plugin();
  plugin.version = FLA_PLUGIN_VERSION + 1;
  EXPECT_THAT([&] { plugin_kernel(&plugin, "new.so"); }, ThrowsMessage<InputError>(HasSubstr("upgrade")));
}

TEST(Names, FallBackToTheCpuOnlyByDefault) {
  if (gpu_count() > 0) GTEST_SKIP() << "this machine has a GPU";
  EXPECT_EQ(open_implementation("")->info().name, "cpu");
  EXPECT_THAT([] { open_implementation("cuda:chunk"); },
              ThrowsMessage<Unavailable>(HasSubstr("needs a GPU")));
}

TEST(Sanitizer, ReportsItsFirstFinding) {
  EXPECT_EQ(sanitizer_report("========= COMPUTE-SANITIZER\nhello\n========= ERROR SUMMARY: 0 errors\n"), "");
  EXPECT_THAT(
      sanitizer_report("========= Invalid __global__ write of size 4 bytes\n=========     at store+0x70\n"
                       "=========\n========= Invalid __global__ read\n"),
      AllOf(HasSubstr("Invalid __global__ write"), EndsWith("at store+0x70")));
}

}  // namespace
}  // namespace fla_verify
