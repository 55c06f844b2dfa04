#include "quant/band.cuh"
#include "quant/cast_kernels.hpp"
#include "quant/row_runs.cuh"

namespace warpsmith::quant {
namespace {

template <class Reader>
__global__ void __launch_bounds__(kTileThreads, Reader::kIsSwiglu ? 3 : 4)
    row_blocks_kernel(const __grid_constant__ CastCall call, const TileGrid grid) {
  if (call.skip.raised()) return;
  const Encoded& out = call.first;
  const Corner corner = grid.corner(blockIdx.x);
  const Index step = corner.column + ThreadRuns::step();
  Index scale_offset = out.scale_offset(corner.row + ThreadRuns::line(0), step);
  read_band<Reader, float>(call.source, corner, [&](int index, const Packet<float, kRun>& packet) {
    const Index line = corner.row + ThreadRuns::line(index);
    cast_in_lanes<kRun>(out, call.given_scales, packet.floats(), line, step, scale_offset,
                        line < out.lines && step < out.steps);
    scale_offset += out.four_lines_on();
  });
}

}  // namespace

void cast_row_blocks(const CastCall& call, const Target& target) {
  const TileGrid grid(call.source);
  with_reader(call.source, [&]<class Reader>(const Reader&) {
    if constexpr (Reader::kIsSwiglu || std::is_same_v<Reader, CodeReader>) {
      launch<row_blocks_kernel<Reader>>(target, grid.shape(), call, grid);
    } else {
      cast_tiles(call, target);  // Floats are quicker copied to shared memory.
    }
  });
}

}  // namespace warpsmith::quant
