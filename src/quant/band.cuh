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
  static __device__ __forceinline__ int step() { return run() * kRun; }
  static __device__ __forceinline__ int line_in_band(int index) {
    return (index * kLines) + (lane_index() / kTileRuns);
  }
  static __device__ __forceinline__ int line(int index) { return (warp_index() * kRun) + line_in_band(index); }
};

/// Lane i of a warp has a value for line i of its band. This is the one for the thread's run at `index`.
template <class T>
__device__ __forceinline__ T of_own_line(T value, int index) {
  return __shfl_sync(kWholeWarp, value, ThreadRuns::line_in_band(index));
}

/// A SwiGLU is bound by its instructions, so a band with no edge and nothing to count has this loop with no tests.
template <class Reader, class T, class Body>
__device__ __forceinline__ void read_whole_swiglus(const Source& source, const SourceRow& row, Index column,
                                                   const Body& body) {
  Reader run;
  run.load_whole(source, of_own_line(row.index, 0), column);
#pragma unroll 1
  for (int i = 0; i < ThreadRuns::kLines; ++i) {
    const Floats<kRun> values =
        source.activation<kRun>(run.gate.floats(), run.up.floats(), of_own_line(row.number, i));
    const auto packet = Packet<T, kRun>::rounded(values);
    if (i + 1 < ThreadRuns::kLines) run.load_whole(source, of_own_line(row.index, i + 1), column);
    body(i, packet);
  }
}

/// Calls `body(index, packet of T)` for each of the thread's runs along rows, in order, loading `Batch` at a time.
/// The whole block calls it.
template <class Reader, int Batch, class T, class Body>
__device__ __forceinline__ void read_band(const Source& source, const Corner& corner, const Body& body) {
  const int line = (warp_index() * kRun) + (lane_index() % kRun);
  const SourceRow row = source.row(corner.row + line);
  const Index column = corner.column + ThreadRuns::step();
  if constexpr (std::is_same_v<Reader, SwigluReader<BFloat16>>) {
    const bool whole = source.aligned && corner.column + kTileSide <= source.columns && row.index >= 0;
    if (source.clamp_counts == nullptr && __all_sync(kWholeWarp, whole) != 0) {
      read_whole_swiglus<Reader, T>(source, row, column, body);
      return;
    }
  }
  ClampCounts counts;
#pragma unroll 1
  for (int first = 0; first < ThreadRuns::kLines; first += Batch) {
    array<PendingRun<Reader>, Batch> runs;
#pragma unroll
    for (int i = 0; i < Batch; ++i) {
      runs[i].load(source, {of_own_line(row.index, first + i), of_own_line(row.number, first + i)}, column);
    }
#pragma unroll
    for (int i = 0; i < Batch; ++i) body(first + i, runs[i].template packet<T>(source, column, counts));
  }
  add_clamp_counts<Reader>(source, counts);
}

}  // namespace warpsmith::quant
