#include "quant/cast_back.hpp"
#include "quant/row_runs.cuh"

namespace warpsmith::quant {
namespace {

// Runs of 8 make one packet of 16-bit results. The Hadamard transform needs all 16 of its values.
template <bool Hadamard>
struct Cut {
  static constexpr int kValues = Hadamard ? kHadamardSize : 8;
  static constexpr int kBatch = 32 / kValues;
  using Grid = RunGrid<kValues, kBatch>;
};

template <bool Hadamard>
__global__ void __launch_bounds__(Cut<Hadamard>::Grid::kThreads)
    cast_back_kernel(const __grid_constant__ CastBackCall call, const typename Cut<Hadamard>::Grid grid) {
  constexpr int kValues = Cut<Hadamard>::kValues;
  constexpr int kBatch = Cut<Hadamard>::kBatch;
  const Encoded& x = call.x;
  const Index step = grid.column();
  if (step >= x.steps) return;
  array<CodedRun<kValues>, kBatch> runs;
#pragma unroll
  for (int i = 0; i < kBatch; ++i) runs[i] = CodedRun<kValues>::load(x, min(grid.row(i), x.lines - 1), step);
#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
    const Index line = grid.row(i);
    if (line >= x.lines) return;
    Floats<kValues> values = runs[i].values(x, line, step);
    if constexpr (Hadamard) values = inverse_hadamard(values, x.hadamard_signs);
    store_floats<kValues>(call.y, line, step, x.steps, values);
  }
}

template <bool Hadamard>
void launch_cast_back(const CastBackCall& call, const Target& target) {
  const typename Cut<Hadamard>::Grid grid(call.x.lines, call.x.steps);
  launch<cast_back_kernel<Hadamard>>(target, grid.shape(), call, grid);
}

void cast_back(const CastBackCall& call, const Target& target) {
  (call.x.hadamard ? launch_cast_back<true> : launch_cast_back<false>)(call, target);
}

}  // namespace

const CastBackKernels kCastBackCuda{cast_back};

}  // namespace warpsmith::quant
