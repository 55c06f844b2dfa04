#pragma once

// A block of threads takes a tile of 128 x 128 values, and each warp a band of 16 of its lines.

#include "device/launch.cuh"
#include "quant/readers.cuh"

namespace warpsmith::quant {

inline constexpr int kTileSide = kWidestBlock;
inline constexpr int kTileRuns = kTileSide / kRun;
inline constexpr int kTileThreads = kTileRuns * kWarpSize;

/// The first row and column of a tile.
struct Corner {
  Index row;
  Index column;
};

class TileGrid {
 public:
  explicit TileGrid(const Source& source)
      : across_(ceil_div(source.columns, kTileSide)), tiles_(across_ * ceil_div(source.rows, kTileSide)) {}

  [[nodiscard]] LaunchShape shape(int shared_bytes = 0) const { return {tiles_, kTileThreads, shared_bytes}; }

  [[nodiscard]] __device__ __forceinline__ Corner corner(unsigned tile) const {
    const auto across = static_cast<unsigned>(across_);
    return {Index{tile / across} * kTileSide, Index{tile % across} * kTileSide};
  }

 private:
  Index across_;
  Index tiles_;
};

/// A thread's runs, in any direction: the same run in every fourth line of its warp's band.
struct ThreadRuns {
  static constexpr int kLines = 4;

  static __device__ __forceinline__ int run() { return lane_index() % kTileRuns; }
  static __device__ __forceinline__ int line(int index) {
    return (warp_index() * kRun) + (index * kLines) + (lane_index() / kTileRuns);
  }
};

/// Calls `body(row of the tile, values)` for each of the thread's runs along rows, in order. The whole block calls
/// it.
template <class Reader, class Body>
__device__ __forceinline__ void read_band(const Source& source, const Corner& corner, const Body& body) {
  constexpr int kBatch = PendingRun<Reader>::kBatch;
  const SourceRow own = source.row(corner.row + (warp_index() * kRun) + (lane_index() % kRun));
  const Index column = corner.column + (ThreadRuns::run() * kRun);
  ClampCounts counts;
#pragma unroll 1
  for (int first = 0; first < ThreadRuns::kLines; first += kBatch) {
    array<PendingRun<Reader>, kBatch> runs;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int lane = ThreadRuns::line(first + i) % kRun;
      runs[i].load(source, {__shfl_sync(kWholeWarp, own.index, lane), __shfl_sync(kWholeWarp, own.number, lane)},
                   column);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) body(ThreadRuns::line(first + i), runs[i].values(source, column, counts));
  }
  add_clamp_counts<Reader>(source, counts);
}

}  // namespace warpsmith::quant
