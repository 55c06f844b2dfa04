#include "core/selection.hpp"

#include <cstdlib>
#include <vector>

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

}  // namespace
}  // namespace warpsmith
