#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <random>

#include "verify/formats/files/binding_steps.h"
#include "verify/testing/paths.h"
#include "verify/testing/readers.h"

namespace fla_verify::testing {
namespace {

namespace fs = std::filesystem;
using ::testing::Contains;
using ::testing::HasSubstr;

template <class Work>
std::string error_of(Work work) {
  try {
    work();
  } catch (const InputError& error) {
    return error.what();
  }
  return "no error";
}

std::string safetensors_bytes(const std::string& header, std::size_t data) {
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), 8) + header + std::string(data, '\0');
}

std::string refusal(const std::string& bytes) {
  return error_of([&] { list_dump(source_of(bytes), "x.safetensors", no_torch); });
}

Call call_of(const std::string& line) { return build_call(Case::parse(line)); }

// A dump that holds these tensors, some under other names.
Dump dump_of(const Tensors& tensors, const Metadata& renamed = {}) {
  Dump dump;
  for (const auto& [name, tensor] : tensors) {
    dump.tensors[renamed.contains(name) ? renamed.at(name) : name] = {
        standard_type(name_of(tensor.dtype())), tensor.shape(), "", [copy = tensor] { return copy; }};
  }
  return dump;
}

CaseFile read(const Dump& dump, const std::string& op, BindSettings settings = {}) {
  settings.set["op"] = op;
  return assemble_case(bind_dump(dump, settings));
}

void expect_same_tensors(const Call& got, const Call& expected) {
  EXPECT_EQ(got.tensors().size(), expected.tensors().size());
  for (const auto& [name, tensor] : expected.tensors()) {
    EXPECT_TRUE(got.find(name) != nullptr && got.tensor(name).identical(tensor)) << name;
  }
}

TEST(AtomicFile, AppearsWholeOrNotAtAll) {
  const ScratchDir scratch;
  write_file(scratch / "out", "old");
  AtomicFile(scratch / "out").write("new, but never committed");
  EXPECT_EQ(read_text(scratch / "out"), "old");
  EXPECT_EQ(std::distance(fs::directory_iterator(scratch.path()), {}), 1);

  fs::create_symlink("out", scratch / "link");
  write_file(scratch / "link", "new");
  EXPECT_TRUE(fs::is_symlink(scratch / "link"));
  EXPECT_EQ(read_text(scratch / "out"), "new");
  EXPECT_THAT(error_of([&] { check_writable(scratch / "missing/out"); }), HasSubstr("cannot be written"));
  EXPECT_THAT(error_of([&] { check_writable(scratch.path()); }), HasSubstr("names a folder"));
}

TEST(CaseFile, ReadsBackWhatWasWritten) {
  const ScratchDir scratch;
  const Call call = call_of("gated_oja_rule lengths=3,0,2 H=1 HV=2 K=3 V=5 scale=0.7 use_k_l2norm=true");
  const Tensor& o = call.tensor("do");
  write_case_file(scratch / "case", {call, {{"o", o}}, Precision::tf32, {{"source", "a \"test\""}}});

  const CaseFile file = read_case_file(scratch / "case");
  expect_same_tensors(file.call, call);
  EXPECT_EQ(file.call.options(), call.options());
  EXPECT_TRUE(file.results.at("o").identical(o));
  EXPECT_EQ(file.precision, Precision::tf32);
  EXPECT_EQ(file.metadata, (Metadata{{"source", "a \"test\""}}));

  TensorFile later = read_safetensors(scratch / "case");
  EXPECT_EQ(later.metadata[kVersionKey], "1");
  later.metadata[kVersionKey] = "2";
  EXPECT_THAT(error_of([&] { assemble_case(later); }), HasSubstr("upgrade"));
}

TEST(CaseFile, RefusesResultsThatCannotBeJudged) {
  const Call call = call_of("gla T=3 H=1 HV=1 K=2 V=4");
  const auto with = [&](const Call& c, const std::string& name, const Tensor& result) {
    TensorFile contents = {c.tensors(), {{"op", "gla"}}};
    contents.tensors[name] = result;
    return error_of([&] { assemble_case(contents); });
  };
  EXPECT_THAT(with(call, "o", call.tensor("q")), HasSubstr("[B, T, HV, V] = [1, 3, 1, 4]"));
  EXPECT_THAT(with(call.forward_only(), "dq", call.tensor("q")),
              HasSubstr("save the upstream gradient as 'do'"));
}

TEST(CaseFile, RefusesAFewBytesThatImplyAHugeResult) {
  const Tensor wide(DType::bf16, {1, 1, 1, 100'000});
  EXPECT_THAT(error_of([&] { assemble_case({{{"q", wide}, {"k", wide}, {"v", wide}}, {{"op", "gla"}}}); }),
              HasSubstr("size limit"));
}

TEST(Safetensors, RefusesClaimsThatTheFileDoesNotBack) {
  const auto one = [](const std::string& shape, const std::string& offsets) {
    return safetensors_bytes(
        R"({"q":{"dtype":"F32","shape":)" + shape + R"(,"data_offsets":)" + offsets + "}}", 8);
  };
  EXPECT_EQ(refusal(one("[2]", "[0,8]")), "no error");
  EXPECT_THAT(refusal(one("[250000000000]", "[0,1000000000000]")), HasSubstr("truncated"));
  EXPECT_THAT(refusal(one("[250000000000]", "[0,8]")), HasSubstr("8 are stored"));
  EXPECT_THAT(refusal(one("[4294967296,4294967296,2]", "[0,8]")), HasSubstr("no tensor is that large"));
  EXPECT_THAT(refusal(one("[1000000000000,0]", "[0,0]")), HasSubstr("no tensor is that large"));
  EXPECT_THAT(refusal(one("[-2]", "[0,8]")), HasSubstr("none negative"));
  EXPECT_THAT(refusal(one("[2]", "[8,0]")), HasSubstr("data_offsets"));
  EXPECT_THAT(refusal(one("[2]", R"([0,8]},"k":{"dtype":"F32","shape":[2],"data_offsets":[0,8])")),
              HasSubstr("share bytes"));
  EXPECT_THAT(refusal(safetensors_bytes("{\"a\":" + std::string(100'000, '['), 0)),
              HasSubstr("nests more than"));
  EXPECT_THAT(refusal("version https://git-lfs.github.com/spec/v1\n"), HasSubstr("git lfs pull"));
}

TEST(Binding, KnowsOtherPeoplesNames) {
  const Call call = call_of("gated_delta_rule T=5 H=1 HV=2 K=3 V=4");
  const CaseFile file = read(dump_of(call.tensors(), {{"q", "kwargs.query"},
                                                      {"k", "K"},
                                                      {"beta", "b"},
                                                      {"initial_state", "h0"},
                                                      {"do", "grad_out"},
                                                      {"dfinal_state", "grad_output.1"}}),
                             "gdn");
  expect_same_tensors(file.call, call);
  EXPECT_THAT(file.notes, Contains(HasSubstr("do from 'grad_out'")));
}

TEST(Binding, StopsWhereTwoReadingsFitAndNamesTheFlag) {
  const Call call = call_of("gated_delta_rule T=5 H=1 HV=2 K=3 V=4");
  const auto stops = [](const Dump& dump) { return error_of([&] { read(dump, "gdn"); }); };

  Dump rivals = dump_of(call.tensors());
  rivals.tensors["query"] = rivals.tensors["k"];
  EXPECT_THAT(stops(rivals), HasSubstr("--map q=q or --map q=query"));
  expect_same_tensors(read(rivals, "gdn", {.map = {{"q", "q"}}}).call, call);

  const Dump misnamed = dump_of(call.tensors(), {{"g", "forget"}});
  EXPECT_THAT(stops(misnamed), HasSubstr("--map g=forget"));
  expect_same_tensors(read(misnamed, "gdn", {.map = {{"g", "forget"}}}).call, call);
  expect_same_tensors(read(misnamed, "gdn", {.map = {{"g", ""}}}).call, call.without("g"));

  Tensors answered = call.forward_only().without("initial_state").tensors();
  answered["y"] = call.tensor("v");
  EXPECT_EQ(read(dump_of(answered), "gdn").results.size(), 0);
  answered["final_state"] = call.tensor("initial_state");
  EXPECT_THAT(stops(dump_of(answered)), HasSubstr("pass --map o=y, or"));
  answered["o"] = call.tensor("v");
  EXPECT_THAT(stops(dump_of(answered, {{"final_state", "S"}})),
              HasSubstr("--map initial_state=S or --map final_state=S"));

  Tensors backward = call.tensors();
  backward["o"] = backward["dv"] = call.tensor("v");
  backward["final_state"] = call.tensor("initial_state");
  backward["dbeta"] = backward["dg"] = call.tensor("g");
  EXPECT_THAT(stops(dump_of(backward, {{"final_state", "S"}})), HasSubstr("--map final_state=S"));
  EXPECT_THAT(stops(dump_of(backward, {{"dg", "dforget"}})), HasSubstr("--map dg=dforget"));

  const Call even = call_of("gated_delta_rule T=5 H=2 K=4 V=4 without=initial_state").forward_only();
  Tensors gated = even.tensors();
  gated["o"] = gated["z"] = even.tensor("v");  // every size of a state, but 4 only once
  EXPECT_EQ(read(dump_of(gated), "gdn").results.size(), 1);

  EXPECT_THAT(stops(dump_of(call.tensors(), {{"q", "args.0"}})), HasSubstr("--map q=NAME"));

  Dump scales = dump_of(call.tensors());
  scales.values = {{"scale", "0.5"}, {"kwargs.scale", "2"}};
  EXPECT_THAT(stops(scales), HasSubstr("--set scale=VALUE"));
  EXPECT_EQ(read(scales, "gdn", {.set = {{"scale", "0.25"}}}).call.number("scale"), 0.25);

  const Dump square = dump_of(call_of("based T=4 H=4 HQ=4 K=3 V=3").tensors());
  EXPECT_THAT(error_of([&] { read(square, "based"); }), HasSubstr("--set head_first=true"));
  const Tensor flipped = read(square, "based", {.set = {{kHeadFirst, "true"}}}).call.tensor("q");
  EXPECT_EQ(flipped.get(3), square.tensors.at("q").load().get(4 * 3));
}

TEST(Binding, AnInputThatCannotBeReadIsNotTakenForAbsent) {
  Dump dump = dump_of(call_of("based T=5 H=1 HQ=1 K=2 V=2").tensors());
  for (const char* text : {"[0, 2.5, 5]", "<skipped>"}) {
    dump.values["kwargs.cu_seqlens"] = text;
    EXPECT_THAT(error_of([&] { read(dump, "based"); }), HasSubstr("--map cu_seqlens="));
  }
  dump.values =
      list_description("{\"cu_seqlens\": [0.0, \"2\", 5]}\r{\"scale\": 2.0}", "", true, nullptr).values;
  EXPECT_EQ(read(dump, "based").call.sequences().size(), 2);
  EXPECT_EQ(read(dump, "based").call.number("scale"), 2);
}

TEST(Binding, ReadsARawGateAsKernelsTakeIt) {
  const Call call = call_of("kda T=5 H=1 HV=2 K=3 V=4 with=A_log,dt_bias lower_bound=-5");
  Tensors flat = call.tensors();
  flat["dt_bias"] = flat["ddt_bias"] = call.tensor("dt_bias").reshaped({6});
  flat["A_log"] = call.tensor("A_log").reshaped({1, 1, 2, 1});
  Dump dump = dump_of(flat);
  dump.values = {{"kwargs.use_gate_in_kernel", "True"}, {"lower_bound", "-5"}};
  expect_same_tensors(read(dump, "kda").call, call);
  EXPECT_EQ(read(dump, "kda").results.at("ddt_bias").shape(), (Shape{2, 3}));

  const CaseFile plain = read(dump, "kda", {.set = {{"use_gate_in_kernel", "false"}}});
  EXPECT_FALSE(plain.call.holds("A_log") || plain.call.holds("dt_bias") || plain.call.holds("lower_bound"));

  dump.tensors.erase("A_log");
  EXPECT_THAT(error_of([&] { read(dump, "kda"); }), HasSubstr("--map A_log="));
  dump.values["kwargs.A_log"] = "None";
  expect_same_tensors(read(dump, "kda").call, call.with({{"A_log", Tensor(DType::fp32, {2})}}));
}

TEST(Binding, RestoresTheTypeThatTheStoredValuesShow) {
  for (const std::string type : {"bf16", "fp16", "fp32"}) {
    const Call call = call_of("gla T=20 H=1 HV=1 K=8 V=8 dtype=" + type).forward_only();
    Tensors doubles = call.tensors();
    doubles["o"] = call.tensor("v");
    for (auto& [name, tensor] : doubles) tensor = tensor.cast(DType::fp64);
    Dump dump = dump_of(doubles);
    dump.case_file = true;
    expect_same_tensors(read(dump, "gla").call, call);
    EXPECT_EQ(read(dump, "gla", {.set = {{"precision", "fp64"}}}).call.tensor("q").dtype(), DType::fp64);

    dump.values[kVersionKey] = "1";  // we wrote it, so its types are meant
    EXPECT_EQ(read(dump, "gla").allowed_precision(), Precision::fp64);
    doubles["o"].set(0, 1.0 / 3);  // a float64 kernel on round inputs
    EXPECT_EQ(read(dump_of(doubles), "gla").allowed_precision(), Precision::fp64);
  }
}

TEST(Binding, TakesThePrecisionOfAutocastFromTheNarrowestType) {
  const Call call = call_of("gla T=20 H=1 HV=1 K=8 V=8 dtype=fp32").forward_only();
  for (const std::string narrow : {"q", "o"}) {
    Tensors tensors = call.tensors();
    tensors[narrow] = call.tensor("v").cast(DType::bf16);
    const CaseFile file = read(dump_of(tensors), "gla");
    EXPECT_EQ(file.allowed_precision(), Precision::bf16) << narrow;
    EXPECT_TRUE(file.call.tensor("k").identical(call.tensor("k")));
    EXPECT_EQ(read(dump_of(tensors), "gla", {.set = {{"precision", "tf32"}}}).allowed_precision(),
              Precision::tf32);
  }
}

TEST(Binding, LeavesATrainersSettingsAlone) {
  Dump dump = dump_of(call_of("gla T=5 H=1 HV=1 K=4 V=4 dtype=fp32").tensors());
  dump.values = {{"trainer.precision", "bf16"}, {"precision", "16-mixed"}, {"grad_scaler.scale", "65536"}};
  EXPECT_EQ(read(dump, "gla").allowed_precision(), Precision::fp32);
  EXPECT_EQ(read(dump, "gla").call.number("scale"), 0.5);
  dump.values["options.precision"] = "tf32";
  EXPECT_EQ(read(dump, "gla").allowed_precision(), Precision::tf32);
}

TEST(Binding, LayoutFlagsHoldBesideAConvention) {
  const Call call = call_of("gla T=5 H=1 HV=1 K=4 V=4").forward_only();
  Dump dump = dump_of(call.tensors());
  dump.values["state_v_first"] = "True";
  for (const char* convention : {"norm_eps=1e-12", "state=vk"}) {
    const Tensor state =
        read(dump, "gla", {.set = {{"convention", convention}}}).call.tensor("initial_state");
    EXPECT_EQ(state.get(1), call.tensor("initial_state").get(4)) << convention;
  }
}

TEST(Binding, PicksOneCallOfManyByItsPrefix) {
  const Call second = call_of("based T=5 H=1 HQ=1 K=2 V=2 seed=2");
  Dump layers;
  layers.add("layers.1", dump_of(call_of("based T=5 H=1 HQ=1 K=2 V=2 seed=1").tensors()));
  layers.add("layers.10", dump_of(second.tensors()));
  expect_same_tensors(read(layers, "based", {.map = {{"*", "layers.10"}}}).call, second);
}

// One seeded edit of the kinds that damage real files.
std::string damaged(std::string bytes, std::mt19937& random) {
  const std::vector<std::string> words = {
      "-1",    "0",    "9999999999999999999", "4294967296", "null", "[]", "{}", "\"", ",", "=",
      "1e999", "\xff", std::string(1, '\0')};
  const std::size_t at = random() % bytes.size();
  switch (random() % 5) {
    case 0:
      return bytes.substr(0, at + 1);
    case 1:
      return bytes.erase(at, random() % 8) + " ";
    case 2:
      return bytes.insert(at, words[random() % words.size()]);
    case 3:
      return bytes.replace(at, 1, 1, static_cast<char>('0' + random() % 10));
    default:
      return bytes.replace(at, 1, 1, static_cast<char>(random()));
  }
}

// Anything but an InputError ends the test. Both outcomes must occur, or the edits prove nothing.
void expect_survives_damage(const std::string& seed, const std::function<bool(const std::string&)>& read) {
  constexpr int kTrials = 1500;
  ASSERT_TRUE(read(seed));
  std::mt19937 random(7);  // NOLINT(bugprone-random-generator-seed): the test must repeat
  int accepted = 0;
  for (int trial = 0; trial < kTrials; ++trial) {
    const std::string once = damaged(seed, random);
    accepted += read(trial % 2 == 0 ? once : damaged(once, random));
  }
  EXPECT_GT(accepted, 0);
  EXPECT_LT(accepted, kTrials);
}

TEST(Readers, SurviveDamagedSafetensors) {
  const ScratchDir scratch;
  write_case_file(scratch / "case", {call_of("kda lengths=1,2 H=1 HV=2 K=2 V=3")});
  const std::string whole = read_text(scratch / "case");
  expect_survives_damage(whole, read_binary);
  for (std::size_t size = 0; size < whole.size(); ++size)
    EXPECT_FALSE(read_binary(whole.substr(0, size))) << size;
}

TEST(Readers, SurviveDamagedDescriptions) {
  const std::string entry =
      R"({"file": "x.bin", "dtype": "bf16", "shape": [1, 2, 1, 2], "offset": 8, "order": "F"})";
  const std::string text = R"({"op": "gdn", "cu_seqlens": [0, 2], "q": )" + entry + R"(, "k": )" + entry +
                           R"(, "v": )" + entry + "}";
  for (const bool lines : {false, true}) {
    expect_survives_damage(text, [&](const std::string& bytes) { return read_description(bytes, lines); });
  }
}

TEST(Readers, SurviveDamagedCaseLines) {
  expect_survives_damage(
      "kda lengths=1,0,70 H=2 HV=4 K=64 dtype=fp16 scale=0.5 gate=steep without=beta seed=7", read_case_line);
}

TEST(Readers, SurviveDamagedReports) {
  const TensorVerdict wrong = {
      .name = "o", .status = Status::fail, .ratio = 3, .map = {2, 3, 2, {0, 1, 2, 3}}};
  const Report report = {.cases = {{.name = "kda",
                                    .op = "kda",
                                    .status = Status::fail,
                                    .tensors = {wrong},
                                    .sequence_starts = {0, 2}}},
                         .tables = {{"table", "", {"a"}, {{"1"}}}},
                         .plots = {{"plot", {{"line", {1, 2}}}, 4}}};
  expect_survives_damage(to_json(report), read_json_report);
}

}  // namespace
}  // namespace fla_verify::testing
