#pragma once

// 128 x 128 values in shared memory, cast a line at a time. Four lanes hold a whole line, a row or a column, so
// its amax takes two shuffles and no barrier. A warp holds eight lines.
//
// Instructions are scarce here, so places are unsigned 32-bit numbers: see `fits_32_bits`.

#include <cuda_pipeline_primitives.h>

#include "device/block_reduce.cuh"
#include "device/launch.cuh"
#include "device/shared_memory.cuh"
#include "device/warp.cuh"
#include "quant/amax.cuh"
#include "quant/fp8_blocks.hpp"
#include "quant/runs.hpp"

namespace warpsmith::quant {

inline constexpr unsigned kLineLength = kWidestBlock;

using E4M3Codec = Float8Codec<Float8E4M3>;

/// A thread's share of its line: a run in each half.
struct LineShare {
  static constexpr int kLanes = 4;
  static constexpr int kValues = kLineLength / kLanes;
  static constexpr int kRuns = kValues / kRun;
  static constexpr int kRunsApart = kLanes * kRun;
  static constexpr int kWarpLines = kWarpSize / kLanes;

  static __device__ __forceinline__ unsigned line() { return threadIdx.x % kWarpSize / kLanes; }
  static __device__ __forceinline__ unsigned step() { return threadIdx.x % kLanes * kRun; }
  static __device__ __forceinline__ bool leads() { return threadIdx.x % kLanes == 0; }
};

/// The first row and column of a tile.
struct TilePlace {
  unsigned row;
  unsigned column;
};

/// The tiles row by row, which suits the memory best, or `downwards` column by column.
class TileOrder {
 public:
  TileOrder(Index rows, Index columns, bool downwards = false)
      : tiles_(ceil_div(rows, kLineLength) * (columns / kLineLength)),
        period_(static_cast<unsigned>(ceil_div(downwards ? rows : columns, kLineLength))),
        downwards_(downwards) {}

  [[nodiscard]] Index tiles() const { return tiles_; }

  [[nodiscard]] __device__ __forceinline__ TilePlace place(unsigned tile) const {
    const unsigned slow = tile / period_ * kLineLength;
    const unsigned fast = tile % period_ * kLineLength;
    return downwards_ ? TilePlace{fast, slow} : TilePlace{slow, fast};
  }

 private:
  Index tiles_;
  unsigned period_;
  bool downwards_;
};

/// Of bfloat16, or of bytes.
template <class T>
class LineTile {
 public:
  static constexpr int kRowChunks = kLineLength / kLanesOf<T>;
  static constexpr int kChunks = kLineLength * kRowChunks;

  __device__ __forceinline__ explicit LineTile(uint4* memory) : chunks_(memory) {}

  /// A row's chunks are permuted, so that what eight lanes read in either direction lies in different banks.
  [[nodiscard]] __device__ __forceinline__ uint4& chunk(unsigned row, unsigned index) const {
    return chunks_[(row * kRowChunks) + (index ^ ((row % 2) | (row / kRun % 4 * 2)))];
  }

  /// The warp starts to fill `Count` rows from `first` on, a multiple of `Count`. Lane i has the index of the i-th
  /// in `matrix`, whose rows are aligned, or a negative one for zeros.
  template <int Count>
  __device__ __forceinline__ void copy_rows(unsigned first, const T* matrix, Index pitch, int index) const {
    const unsigned row = threadIdx.x % kWarpSize / kRowChunks;
    const unsigned part = threadIdx.x % kRowChunks;
    const auto* bytes = reinterpret_cast<const char*>(matrix + (part * kLanesOf<T>));
    const int byte_pitch = static_cast<int>(pitch * sizeof(T));
#pragma unroll
    for (int i = 0; i < Count; i += kWarpSize / kRowChunks) {
      const int from = __shfl_sync(kWholeWarp, index, static_cast<int>(i + row));
      const unsigned to = shared_address(&chunk(first + row + (i / kRun * kRun), part)) + (i % kRun * kRowBytes);
      copy_packet_async(to, bytes + (Index{from} * byte_pitch), from < 0 ? 0 : kPacketBytes);
    }
    __pipeline_commit();
  }

  /// After this, the warp may read what it has copied.
  static __device__ __forceinline__ void finish_copies() {
    __pipeline_wait_prior(0);
    __syncwarp();
  }

  /// Where the thread's share of row `first + LineShare::line()` has its chunk `part`.
  [[nodiscard]] __device__ __forceinline__ uint4& share_chunk(unsigned first, int part) const {
    static_assert(sizeof(T) == 2);
    uint4* in_first_run = &chunk(first + LineShare::line(), (LineShare::step() / kLanesOf<T>)+(part % 2));
    return in_first_run[part / 2 * kRowChunks / 2];
  }

  [[nodiscard]] __device__ __forceinline__ Packet<T, LineShare::kValues> row_share(unsigned first) const {
    return {{share_chunk(first, 0), share_chunk(first, 1), share_chunk(first, 2), share_chunk(first, 3)}};
  }

  /// How far the eight values of a share's chunk `part` are from its first.
  static __device__ __forceinline__ int part_step(int part) {
    return (part / 2 * LineShare::kRunsApart) + (part % 2 * kRun / 2);
  }

  /// Eight rows of the thread's share of a column of 16-bit elements, in chunk `index` of the rows. The whole warp
  /// calls it.
  [[nodiscard]] __device__ __forceinline__ uint4 column_chunk(unsigned index, int part) const {
    // Lane 8m + 2t + e names the row that gives element 2m + e to the t-th lane of every line.
    const unsigned lane = threadIdx.x % kWarpSize;
    const unsigned row = (lane % 8 / 2 * kRun) + (lane / 8 * 2) + (lane % 2);
    uint4 words;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "r"(shared_address(&chunk(row, index)) + (part_step(part) * kRowBytes))
                 : "memory");
    return words;
  }

  [[nodiscard]] __device__ __forceinline__ Packet<T, LineShare::kValues> column_share(unsigned first) const {
    const unsigned index = first / kLanesOf<T>;
    return {{column_chunk(index, 0), column_chunk(index, 1), column_chunk(index, 2), column_chunk(index, 3)}};
  }

 private:
  static constexpr int kRowBytes = kRowChunks * kPacketBytes;

  uint4* chunks_;
};

/// The whole warp calls it.
__device__ __forceinline__ unsigned line_amax(unsigned share_amax) {
  return LaneGroup<LineShare::kLanes>{}.reduce(share_amax, [](unsigned a, unsigned b) { return max(a, b); });
}

/// The whole block of threads calls it, and it is a barrier.
__device__ __forceinline__ unsigned tile_amax(unsigned own_amax) {
  return block_reduce(own_amax, [](unsigned own) { return __reduce_max_sync(kWholeWarp, own); });
}

/// For a format that `scales_by_amax`, with what is known of it as constants.
__device__ __forceinline__ BlockScale e4m3_scale(const Scaling& given, unsigned amax) {
  const ScaleRule rule = given.rule == ScaleRule::kAmax ? ScaleRule::kAmax : ScaleRule::kCeil;
  return Scaling{.rule = rule, .largest = E4M3Codec::kMax, .floor = given.floor}.choose(float_of(amax));
}

__device__ __forceinline__ Index wide_product(unsigned count, Index stride) {
  return static_cast<Index>(std::uint64_t{count} * static_cast<unsigned>(stride));
}

/// FP32 scales lie by rows or by columns, so two strides find one.
__device__ __forceinline__ float& scale_at(const Encoded& e, unsigned grid_row, unsigned step) {
  return static_cast<float*>(e.scales)[wide_product(grid_row, e.grid.rows.stride) +
                                       wide_product(step / kLineLength, e.grid.columns.stride)];
}

/// Run `run` of the thread's share of the block at (line, step), in data that is regular.
__device__ __forceinline__ uint4& regular_run(const Encoded& e, unsigned line, unsigned step, int run) {
  std::uint8_t* first = e.data + (wide_product(line, e.pitch) + (step + LineShare::step()));
  return *reinterpret_cast<uint4*>(first + (Index{run} * LineShare::kRunsApart));
}

/// Writes the thread's share of the 128 values at (line, step), and the scale of their block of 2^line_shift lines.
template <bool Regular>
__device__ __forceinline__ void store_share(const Encoded& out, unsigned line, unsigned step,
                                            const Floats<LineShare::kValues>& values, unsigned amax,
                                            int line_shift = 0) {
  const BlockScale scale = e4m3_scale(out.scaling, amax);
  const bool live = line < static_cast<unsigned>(out.lines);
  if (live && LineShare::leads() && (line >> line_shift << line_shift) == line) {
    scale_at(out, line >> line_shift, step) = float_of(scale.stored);
  }
#pragma unroll
  for (int run = 0; run < LineShare::kRuns; ++run) {
    Floats<kRun> scaled;
#pragma unroll
    for (int i = 0; i < kRun; ++i) scaled[i] = values[(run * kRun) + i] * scale.multiplier;
    const Words<4> codes = E4M3Codec::encode<kRun>(scaled);
    const unsigned first = step + LineShare::step() + (run * LineShare::kRunsApart);
    if (!live || first >= static_cast<unsigned>(out.steps)) continue;
    if constexpr (Regular) {
      regular_run(out, line, step, run) = {codes[0], codes[1], codes[2], codes[3]};
    } else {
      run_bytes<kRun>(E4M3Codec{}, out, line, first).store(codes);
    }
  }
}

/// The warp casts eight rows of a tile from `first` on, or `down` eight columns. With a `line_shift` the blocks are
/// whole tiles, and `shared_amax` is this one's.
template <bool Regular>
__device__ __forceinline__ void cast_lines(const LineTile<BFloat16>& tile, const TilePlace& place, unsigned first,
                                           const Encoded& out, bool down, int line_shift = 0,
                                           unsigned shared_amax = 0) {
  const auto share = down ? tile.column_share(first) : tile.row_share(first);
  const unsigned amax = line_shift == 0 ? line_amax(amax_of<false>(share)) : shared_amax;
  store_share<Regular>(out, (down ? place.column : place.row) + first + LineShare::line(),
                       down ? place.row : place.column, share.floats(), amax, line_shift);
}

}  // namespace warpsmith::quant
