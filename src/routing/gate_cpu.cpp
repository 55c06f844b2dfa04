#include <cstddef>
#include <vector>

#include "core/parallel.hpp"
#include "routing/gate_rows.hpp"

namespace warpsmith {
namespace {

struct LoneThread {
  static constexpr int kSize = 1;
  static constexpr int kHeld = 8;
  static constexpr bool kHoldsRow = false;
  int lane = 0;

  static Key max(Key value) { return value; }
  static int min(int value) { return value; }
  static float sum(float value) { return value; }
  static void sync() {}
};

template <class Call>
void route(const Call& call, const Target& /*target*/) {
  constexpr Index kTokensEach = 32;
  const Index tokens = call.logits.rows;
  parallel_for(ceil_div(tokens, kTokensEach), kTokensEach * call.logits.columns, [&](Index run) {
    std::vector<std::byte> scratch(call.scratch.words() * sizeof(Key));
    const Tables tables(call.scratch, reinterpret_cast<Key*>(scratch.data()));
    for (Index token = run * kTokensEach; token < std::min(tokens, (run + 1) * kTokensEach); ++token) {
      route_token(LoneThread{}, call, token, tables);
    }
  });
}

}  // namespace

const GateKernels kGateCpu{route<TopkCall>, route<GateCall>, route<GateGradientCall>};

}  // namespace warpsmith
