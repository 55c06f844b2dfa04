#include "quant/cast_kernels.hpp"
#include "quant/readers.cuh"
#include "quant/row_runs.cuh"

namespace warpsmith::quant {
namespace {

template <class Reader>
using Grid = RunGrid<kRun, PendingRun<Reader>::kBatch>;

template <class Reader>
__global__ void __launch_bounds__(Grid<Reader>::kThreads, 4)
    row_blocks_kernel(const __grid_constant__ CastCall call, const Grid<Reader> grid) {
  constexpr int kBatch = PendingRun<Reader>::kBatch;
  if (call.skip.raised()) return;
  const Source& source = call.source;
  const Index column = grid.column();
  array<SourceRow, kBatch> rows;
#pragma unroll
  for (int i = 0; i < kBatch; ++i) rows[i] = source.row(grid.row(i));
  array<PendingRun<Reader>, kBatch> runs;
#pragma unroll
  for (int i = 0; i < kBatch; ++i) runs[i].load(source, rows[i], column);

  ClampCounts counts;
#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
    const Index row = grid.row(i);
    cast_in_lanes<kRun>(call.first, call.given_scales, runs[i].values(source, column, counts), row, column,
                        row < source.rows && column < source.columns);
  }
  add_clamp_counts<Reader>(source, counts);
}

}  // namespace

void cast_row_blocks(const CastCall& call, const Target& target) {
  with_reader<kRun>(call.source, [&]<class Reader>(const Reader&) {
    const Grid<Reader> grid(call.source.rows, call.source.columns);
    launch<row_blocks_kernel<Reader>>(target, grid.shape(), call, grid);
  });
}

}  // namespace warpsmith::quant
