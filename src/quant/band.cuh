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

// A SwiGLU and a decoding are bound by their instructions, so a band with no edge has one of these loops with no
// tests.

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

template <class T, class Body>
__device__ __forceinline__ void read_whole_e4m3(Encoded codes, const SourceRow& row, Index column,
                                                const Body& body) {
  codes.element = Element::kE4M3;  // Now constants.
  codes.regular = true;
  // A lane finds where its own line's scales start, for all the lanes that read that line.
  const Index line_offset = codes.grid.rows.offset(row.index >> codes.block.line_shift);
  const Index step_offset = codes.grid.columns.offset(column >> codes.block.step_shift);
  array<CodedRun<kRun>, ThreadRuns::kLines> runs;
#pragma unroll
  for (int i = 0; i < ThreadRuns::kLines; ++i) {
    runs[i] =
        CodedRun<kRun>::load(codes, of_own_line(row.index, i), column, of_own_line(line_offset, i) + step_offset);
  }
#pragma unroll
  for (int i = 0; i < ThreadRuns::kLines; ++i) {
    body(i, Packet<T, kRun>::rounded(
                times<kRun>(runs[i].unscaled(codes.element), codes.scaling.value(runs[i].scale))));
  }
}

/// Calls `body(index, packet of T)` for each of the thread's runs along rows, in order.
/// The whole block calls it.
template <class Reader, class T, class Body>
__device__ __forceinline__ void read_band(const Source& source, const Corner& corner, const Body& body) {
  const int line = (warp_index() * kRun) + (lane_index() % kRun);
  const SourceRow row = source.row(corner.row + line);
  const Index column = corner.column + ThreadRuns::step();
  const auto whole = [&] {
    return __all_sync(kWholeWarp, corner.column + kTileSide <= source.columns && row.index >= 0) != 0;
  };
  if constexpr (std::is_same_v<Reader, SwigluReader<BFloat16>>) {
    if (source.aligned && source.clamp_counts == nullptr && whole())
      return read_whole_swiglus<Reader, T>(source, row, column, body);
  } else if constexpr (std::is_same_v<Reader, CodeReader>) {
    const Encoded& codes = source.codes;
    if (codes.element == Element::kE4M3 && codes.regular && !codes.transposed && codes.block.step_shift > 0 &&
        whole()) {
      return read_whole_e4m3<T>(codes, row, column, body);
    }
  }
  constexpr int kBatch = PendingRun<Reader>::kBatch;
  ClampCounts counts;
#pragma unroll 1
  for (int first = 0; first < ThreadRuns::kLines; first += kBatch) {
    array<PendingRun<Reader>, kBatch> runs;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      runs[i].load(source, {of_own_line(row.index, first + i), of_own_line(row.number, first + i)}, column);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) body(first + i, runs[i].template packet<T>(source, column, counts));
  }
  add_clamp_counts<Reader>(source, counts);
}

}  // namespace warpsmith::quant
