#include "core/selection.hpp"

#include <cstdlib>
#include <map>
#include <memory>
#include <vector>

#include "core/base.hpp"
#include "core/plugin.hpp"
#include "core/registry.hpp"
#include "support.hpp"

namespace warpsmith {
namespace {

using Backends = std::vector<const Backend*>;

struct Policy : testing::Test {
  Backends known{&kSm90Backend, &kCudaBackend, &kCpuBackend};
  Backends candidates = known;
  std::string_view declining;
  std::string warning;

  std::string_view pick(const DeviceInfo& device, const Request& request = {}) {
    const Selection selection = select_backend("op", candidates, known, device, request, [&](std::size_t index) {
      return candidates[index]->name == declining ? "too wide" : "";
    });
    warning = selection.warning;
    return candidates[selection.index]->name;
  }
};

TEST_F(Policy, RankDecidesAmongBackendsThatRunOnTheDevice) {
  EXPECT_EQ(pick({}), "cpu");
  EXPECT_EQ(pick(card(90)), "sm90");
  for (const int capability : {80, 86, 89, 100, 120}) EXPECT_EQ(pick(card(capability)), "cuda") << capability;
}

TEST_F(Policy, EachCardFromTuringToBlackwellGetsOnlyWhatRunsOnIt) {
  constexpr Backend kBlackwell{"blackwell", {DeviceType::kCuda, 100, 103}, 10};
  constexpr Backend kAnyCard{"any", {DeviceType::kCuda, 75, 9999}, 200};
  known = candidates = {&kBlackwell, &kSm90Backend, &kCudaBackend, &kCpuBackend, &kAnyCard};
  const std::map<int, std::string_view> best{{75, "any"},   {80, "cuda"}, {86, "cuda"},       {87, "cuda"},
                                             {89, "cuda"},  {90, "sm90"}, {100, "blackwell"}, {103, "blackwell"},
                                             {110, "cuda"}, {120, "cuda"}};
  for (const auto& [capability, name] : best) {
    const DeviceInfo device = card(capability);
    EXPECT_EQ(pick(device), name) << capability;
    EXPECT_EQ(pick(device, {"any", "the call"}), "any") << capability;
    for (const std::string_view special : {"sm90", "blackwell"}) {
      if (special == name) continue;
      EXPECT_THAT([&] { pick(device, {special, "the call"}); }, fails_with(concat("cuda:0 is sm_", capability)));
    }
  }
}

TEST_F(Policy, ABackendWithoutItsModuleRunsNowhere) {
  constexpr Backend kTile{"tile", {DeviceType::kCuda, 80, 9999, "cuda.tile"}, 10};
  known = candidates = {&kTile, &kCudaBackend};
  EXPECT_EQ(pick(card(100)), "cuda");
  EXPECT_THAT([&] { pick(card(100), {"tile", "the call"}); }, fails_with("needs the module cuda.tile"));
}

TEST_F(Policy, ANameHasTheCapabilityThatItDeclaredForThisOp) {
  constexpr Backend kOtherOp{"mine", {DeviceType::kCuda, 100, 100}, 200};
  constexpr Backend kThisOp{"mine", {DeviceType::kCuda, 90, 90}, 200};
  known = {&kCudaBackend, &kOtherOp, &kThisOp};
  candidates = {&kCudaBackend, &kThisOp};
  EXPECT_EQ(pick(card(90), {"mine", "the pin"}), "mine");
  EXPECT_THAT([&] { pick(card(100), {"mine", "the pin"}); }, fails_with("needs sm_90 at most"));
  candidates = {&kCudaBackend};
  EXPECT_EQ(pick(card(90), {"mine", "the pin"}), "cuda");
}

TEST_F(Policy, AnOldCardIsRefusedAndNeverSentToTheCpu) {
  EXPECT_THAT([&] { pick(card(75)); }, fails_with("'cuda': it needs sm_80 at least and cuda:0 is sm_75"));
}

TEST_F(Policy, ARequestBeatsRank) { EXPECT_EQ(pick(card(90), {"cuda", "the call"}), "cuda"); }

TEST_F(Policy, ARequestThatCannotBeMetIsAnError) {
  EXPECT_THAT([&] { pick(card(100), {"sm90", "the call"}); },
              fails_with("needs sm_90 at most and cuda:0 is sm_100"));
  EXPECT_THAT([&] { pick(card(90), {"cpu", "the call"}); }, fails_with("needs CPU tensors"));
  EXPECT_THAT([&] { pick({}, {"tpu", "X"}); },
              fails_with("X asks for backend 'tpu', but this build has only: sm90"));
}

TEST_F(Policy, TheNextTakesADeclinedCallQuietlyIfNoneWasRequested) {
  declining = "sm90";
  EXPECT_EQ(pick(card(90), {.strict = true}), "cuda");
  EXPECT_EQ(warning, "");
}

TEST_F(Policy, ARequestedBackendThatDeclinesWarnsOrFailsWhenStrict) {
  declining = "sm90";
  EXPECT_EQ(pick(card(90), {"sm90", "the call", true}), "cuda");
  EXPECT_EQ(warning, "op: the call asks for backend 'sm90', but too wide; using 'cuda'");
  EXPECT_THAT([&] { pick(card(90), {"sm90", "the call", true, true}); }, fails_with("WARPSMITH_STRICT forbids"));
}

TEST_F(Policy, WhenAllDeclineTheErrorHasTheirReasons) {
  declining = "cuda";
  EXPECT_THAT([&] { pick(card(80)); }, fails_with("no backend can take this call; 'cuda': too wide"));
}

TEST_F(Policy, AMissingOpFallsBackOnlyFromARequestForAllOps) {
  candidates = {&kCudaBackend, &kCpuBackend};
  EXPECT_EQ(pick(card(90), {"sm90", "the pin", false}), "cuda");
  EXPECT_THAT(warning, testing::HasSubstr("does not implement this op"));
  EXPECT_THAT([&] { pick(card(90), {"sm90", "the call", true}); }, fails_with("does not implement this op"));
}

// A made-up op with four backends on the CPU, each of which returns its number.
struct Probe {
  int (*number)(const int&, const Target&);
  std::string (*decline)(const int&, const DeviceInfo&);
};

template <int Number>
constexpr Probe kProbe{
    [](const int&, const Target&) { return Number; },
    [](const int& refused, const DeviceInfo&) { return std::string(refused == Number ? "no" : ""); }};

constexpr Backend kFirst{"a", {}, 200};
constexpr Backend kTied{"b", {}, 200};
constexpr Backend kThird{"c", {}, 300};
constexpr Backend kLast{"d", {}, 400};

struct Registry : testing::Test {
  Op<Probe> op{"probe", {{&kLast, &kProbe<4>}, {&kTied, &kProbe<2>}, {&kFirst, &kProbe<1>}, {&kThird, &kProbe<3>}}};

  Registry() { clear(); }
  ~Registry() override { clear(); }

  static void clear() {
    for (const char* name : {"WARPSMITH_BACKEND", "WARPSMITH_BACKEND_PROBE", "WARPSMITH_STRICT"}) unsetenv(name);
    set_backend({});
    set_warning_handler({});
  }

  [[nodiscard]] int run(std::string_view backend = {}, int refused = 0) const {
    return op.run(&Probe::number, refused, {}, {.backend = backend});
  }
};

TEST_F(Registry, EachSourceOutranksTheOnesBelowIt) {
  EXPECT_EQ(run(), 1);
  set_backend("b");
  EXPECT_EQ(run(), 2);
  setenv("WARPSMITH_BACKEND", "c", 1);
  EXPECT_EQ(run(), 3);
  setenv("WARPSMITH_BACKEND_PROBE", "d", 1);
  EXPECT_EQ(run(), 4);
  EXPECT_EQ(explain_backend("probe", {}).reason, "asked for by WARPSMITH_BACKEND_PROBE");
  EXPECT_EQ(run("a"), 1);
  EXPECT_EQ(last_backend("probe"), "a");
}

TEST_F(Registry, ADeclinedRequestWarnsOnce) {
  std::vector<std::string> warnings;
  set_warning_handler([&](const std::string& message) { warnings.push_back(message); });
  EXPECT_EQ(run("c", 3), 1);
  EXPECT_EQ(run("c", 3), 1);
  EXPECT_THAT(warnings, testing::ElementsAre("probe: the call asks for backend 'c', but no; using 'a'"));
  setenv("WARPSMITH_STRICT", "1", 1);
  EXPECT_THAT([&] { return run("c", 3); }, fails_with("WARPSMITH_STRICT"));
}

struct Counter final : Plugin {
  int offers = 0;
  std::string refusal;

  Answer offer(const EntryCall& /*call*/, Device /*device*/) override {
    ++offers;
    return {refusal};
  }
  [[nodiscard]] std::vector<Tally> tallies() const override { return {}; }
};

struct WithPlugin : Registry {
  std::shared_ptr<Counter> plugin = std::make_shared<Counter>();

  WithPlugin() { add_plugin("probe", {"mine", {}, 1}, plugin); }
  ~WithPlugin() override { remove_plugin("mine", {}); }

  /// The number of the built-in backend that did it, or 0.
  [[nodiscard]] int work(std::string_view backend = {}) const {
    return op.run(&Probe::number, 0, {}, {.backend = backend}, Purpose::kWork);
  }
};

TEST_F(WithPlugin, ItStandsInForEveryStepOfAnEntryButNotForQuestions) {
  setenv("WARPSMITH_STRICT", "1", 1);
  EntryCall call("probe", nullptr, 0);
  EXPECT_EQ(run("mine"), 1);
  EXPECT_EQ(work("mine"), 0);
  EXPECT_EQ(work("mine"), 0);
  EXPECT_EQ(plugin->offers, 1);
  EXPECT_EQ(last_backend("probe"), "mine");
}

TEST_F(WithPlugin, AnEntryThatItDeclinedIsNotOfferedAgain) {
  set_warning_handler([](const std::string&) {});
  plugin->refusal = "no";
  EntryCall call("probe", nullptr, 0);
  EXPECT_EQ(work("mine"), 1);
  EXPECT_EQ(work("mine"), 1);
  EXPECT_EQ(plugin->offers, 1);
}

TEST_F(WithPlugin, ACallStraightToTheLibraryPassesItOver) {
  EXPECT_EQ(work(), 1);
  setenv("WARPSMITH_STRICT", "1", 1);
  EXPECT_THAT([&] { return work("mine"); }, fails_with("only calls that come through TVM FFI"));
  EXPECT_EQ(plugin->offers, 0);
}

TEST_F(WithPlugin, WhereOnlyItRunsNoWorkspaceIsNeeded) {
  const Op<Probe> gpu_only{"gpu_only", {{&kCudaBackend, &kProbe<1>}}};
  EXPECT_THAT([&] { return gpu_only.run(&Probe::number, 0, {}, {}); }, fails_with("no backend can take"));
  add_plugin("gpu_only", {"mine", {}, 1}, plugin);
  EXPECT_EQ(gpu_only.run(&Probe::number, 0, {}, {}), 0);
}

}  // namespace
}  // namespace warpsmith
