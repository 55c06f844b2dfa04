#include "core/parallel.hpp"
#include "quant/cast_back.hpp"

namespace warpsmith::quant {
namespace {

void cast_back(const CastBackCall& call, const Target& /*target*/) {
  const Encoded& x = call.x;
  parallel_for(x.lines, x.steps, [&](Index line) {
    for (Index step = 0; step < x.steps; step += kRun) {
      Floats<kRun> values = CodedRun<kRun>::load(x, line, step).values(x, line, step);
      if (x.hadamard) values = inverse_hadamard(values, x.hadamard_weights);
      for (int i = 0; i < kRun && step + i < x.steps; ++i) call.y.set_number(line, step + i, values[i]);
    }
  });
}

void cast_back_both(const CastBackCall& first, const CastBackCall& second, const Target& target) {
  cast_back(first, target);
  cast_back(second, target);
}

}  // namespace

const CastBackKernels kCastBackCpu{cast_back, cast_back_both};

}  // namespace warpsmith::quant
