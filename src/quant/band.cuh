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
  static __device__ __forceinline__ int line_in_band(int index) {
    return (index * kLines) + (lane_index() / kTileRuns);
  }
  static __device__ __forceinline__ int line(int index) { return (warp_index() * kRun) + line_in_band(index); }
};

/// Calls `body(index, packet of T)` for each of the thread's runs along rows, in order. The whole block calls
/// it.
template <class Reader, int Ahead, class T, class Body>
__device__ __forceinline__ void read_band(const Source& source, const Corner& corner, const Body& body) {
  const SourceRow own = source.row(corner.row + (warp_index() * kRun) + (lane_index() % kRun));
  const Index column = corner.column + (ThreadRuns::run() * kRun);
  const auto load = [&](PendingRun<Reader>& run, int index) {
    const int lane = ThreadRuns::line_in_band(index);
    run.load(source, {__shfl_sync(kWholeWarp, own.index, lane), __shfl_sync(kWholeWarp, own.number, lane)}, column);
  };
  array<PendingRun<Reader>, Ahead> runs;
#pragma unroll
  for (int i = 0; i < Ahead; ++i) load(runs[i], i);
  ClampCounts counts;
#pragma unroll 1
  for (int first = 0; first < ThreadRuns::kLines; first += Ahead) {
#pragma unroll
    for (int i = 0; i < Ahead; ++i) {
      const auto packet = runs[i].template packet<T>(source, column, counts);
      if (first + Ahead < ThreadRuns::kLines) load(runs[i], first + Ahead + i);
      body(first + i, packet);
    }
  }
  add_clamp_counts<Reader>(source, counts);
}

}  // namespace warpsmith::quant
