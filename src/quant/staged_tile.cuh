#pragma once

// 128 x 128 values of a source in shared memory, where runs can be read along rows or down columns.

#include <cuda_pipeline_primitives.h>

#include "formats/hadamard.hpp"
#include "quant/amax.cuh"
#include "quant/readers.cuh"

namespace warpsmith::quant {

inline constexpr int kTileSide = 128;
inline constexpr int kTileRuns = kTileSide / kRun;
/// A warp for each band of 16 rows.
inline constexpr int kTileThreads = kTileRuns * kWarpSize;

/// A word for each run of each line of a tile, as [run][line]. The spare words put neighbours in other banks.
struct alignas(kPacketBytes) RunTable {
  array<array<unsigned, kTileSide + 4>, kTileRuns> at;

  /// Gives each group of `lines` the greatest of its entries for each run. The whole block calls it.
  __device__ __forceinline__ void share_among(int lines) {
    auto& four = reinterpret_cast<uint4&>(at[warp_index()][4 * lane_index()]);
    unsigned amax = max(max(four.x, four.y), max(four.z, four.w));
    for (int distance = 1; 4 * distance < lines; distance *= 2)
      amax = max(amax, __shfl_xor_sync(kWholeWarp, amax, distance));
    four = {amax, amax, amax, amax};
    __syncthreads();
  }
};

/// A thread's runs, in any direction: the same run in each of four lines of its warp's band.
struct ThreadRuns {
  static constexpr int kLines = kRun * kTileRuns / kWarpSize;

  static __device__ __forceinline__ int run() { return lane_index() % kTileRuns; }
  static __device__ __forceinline__ int line(int index) {
    return (warp_index() * kRun) + (index * kLines) + (lane_index() / kTileRuns);
  }
};

template <class T>
class StagedTile {
 public:
  static constexpr int kBytes = kTileSide * kTileSide * sizeof(T);

  Index first_row;
  Index first_column;

  __device__ __forceinline__ StagedTile(void* memory, Index row, Index column)
      : first_row(row), first_column(column), elements_(static_cast<T*>(memory)) {}

  /// Fills the warp's band, if that can be done by copying alone.
  [[nodiscard]] __device__ __forceinline__ bool copy(const Source& source) const {
    const Matrix& x = source.floats;
    const bool inside = first_row + kTileSide <= source.rows && first_column + kTileSide <= source.columns;
    if (!inside || source.gather || x.column_stride != 1 || x.row_stride % kLanes != 0 ||
        !is_packet_aligned(x.data)) {
      return false;
    }
    constexpr int kRowsAtOnce = kWarpSize / kChunks;
    const int row = (warp_index() * kRun) + (lane_index() / kChunks);
    const int column = lane_index() % kChunks * kLanes;
    const T* from = static_cast<const T*>(x.data) + ((first_row + row) * x.row_stride) + first_column + column;
    T* to = at(row, column);
#pragma unroll
    for (int i = 0; i < kRun; i += kRowsAtOnce, from += kRowsAtOnce * x.row_stride) {
      __pipeline_memcpy_async(to + (i * kTileSide), from, kPacketBytes);
    }
    __pipeline_commit();
    __pipeline_wait_prior(0);
    return true;
  }

  /// Fills the warp's band through a reader of runs of 8. The whole block calls it.
  template <class Reader>
  __device__ __forceinline__ void read(const Source& source) const {
    constexpr int kValues = Reader::kValues;
    constexpr int kLanesPerRow = kTileSide / kValues;
    constexpr int kRowsAtOnce = kWarpSize / kLanesPerRow;
    constexpr int kBatch = PendingRun<Reader>::kBatch;
    const int band = warp_index() * kRun;
    const SourceRow own = source.row(first_row + band + (lane_index() % kRun));
    const int column = lane_index() % kLanesPerRow * kValues;
    ClampCounts counts;
#pragma unroll 1
    for (int first = lane_index() / kLanesPerRow; first < kRun; first += kBatch * kRowsAtOnce) {
      array<PendingRun<Reader>, kBatch> runs;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int row = first + (i * kRowsAtOnce);
        runs[i].load(source, {__shfl_sync(kWholeWarp, own.index, row), __shfl_sync(kWholeWarp, own.number, row)},
                     first_column + column);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const auto packet = Packet<T, kValues>::rounded(runs[i].values(source, first_column + column, counts));
#pragma unroll
        for (int j = 0; j < packet.kChunks; ++j) {
          chunk(band + first + (i * kRowsAtOnce), column + (j * kLanes)) = packet.chunks[j];
        }
      }
    }
    add_clamp_counts<Reader>(source, counts);
  }

  /// `down` a column, or along a row.
  [[nodiscard]] __device__ __forceinline__ Floats<kRun> run(bool down, int line, int run) const {
    if (!down) return row_run(line, run).floats();
    const T* first = at(run * kRun, line);
    Floats<kRun> values;
#pragma unroll
    for (int i = 0; i < kRun; ++i) values[i] = to_float(first[i * kTileSide]);
    return values;
  }

  /// The amax of each run in the warp's band.
  template <bool KeepsNan>
  __device__ __forceinline__ void find_amaxes(bool down, RunTable& table) const {
    if (down) return find_column_amaxes<KeepsNan>(table);
#pragma unroll
    for (int i = 0; i < ThreadRuns::kLines; ++i) {
      const Packet<T, kRun> packet = row_run(ThreadRuns::line(i), ThreadRuns::run());
      table.at[ThreadRuns::run()][ThreadRuns::line(i)] =
          amax_of_words<T, KeepsNan, sizeof(packet) / 4>([&](int word) { return packet.word(word); });
    }
  }

  /// A tile of float16 cannot hold a Hadamard transform, so no output with one has such a tile.
  __device__ __forceinline__ void transform_if(const Encoded& /*out*/) const
    requires std::is_same_v<T, Float16>
  {}

  /// For an output with a Hadamard transform, replaces each column of the warp's band by that, rounded to bfloat16.
  __device__ __forceinline__ void transform_if(const Encoded& out) const
    requires(!std::is_same_v<T, Float16>)
  {
    if (!out.hadamard) return;
    struct alignas(2 * sizeof(T)) Pair {
      T first;
      T second;
    };
#pragma unroll 1
    for (int column = 2 * lane_index(); column < kTileSide; column += 2 * kWarpSize) {
      auto* pairs = reinterpret_cast<Pair*>(at(warp_index() * kRun, column));
      Floats<kRun> first;
      Floats<kRun> second;
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        const Pair pair = pairs[i * kTileSide / 2];
        first[i] = to_float(pair.first);
        second[i] = to_float(pair.second);
      }
      first = hadamard(first, out.hadamard_signs);
      second = hadamard(second, out.hadamard_signs);
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        if constexpr (std::is_same_v<T, float>) {
          pairs[i * kTileSide / 2] = {round_to<BFloat16>(first[i]), round_to<BFloat16>(second[i])};
        } else {
          reinterpret_cast<__nv_bfloat162&>(pairs[i * kTileSide / 2]) = __floats2bfloat162_rn(first[i], second[i]);
        }
      }
    }
    __syncwarp();
  }

 private:
  static constexpr int kLanes = kLanesOf<T>;
  static constexpr int kChunks = kTileSide / kLanes;

  /// A row's 16-byte chunks are permuted, so that eight runs of a row, or of a column, lie in different banks.
  /// All the rows of a band have the same order.
  [[nodiscard]] __device__ __forceinline__ T* at(unsigned row, unsigned column) const {
    const unsigned chunk = column / kLanes;
    return elements_ + (row * kTileSide) + (column ^ (((row / kRun) ^ (chunk / 8)) * kLanes));
  }

  [[nodiscard]] __device__ __forceinline__ uint4& chunk(int row, int column) const {
    return *reinterpret_cast<uint4*>(at(row, column));
  }

  [[nodiscard]] __device__ __forceinline__ Packet<T, kRun> row_run(int row, int run) const {
    Packet<T, kRun> packet;
#pragma unroll
    for (int i = 0; i < packet.kChunks; ++i) packet.chunks[i] = chunk(row, (run * kRun) + (i * kLanes));
    return packet;
  }

  template <bool KeepsNan>
  __device__ __forceinline__ void find_column_amaxes(RunTable& table) const {
    constexpr int kWords = sizeof(T);  // Of four columns.
    struct alignas(4 * kWords) Four {
      Words<kWords> words;
    };
    const int column = 4 * lane_index();
    const auto* fours = reinterpret_cast<const Four*>(at(warp_index() * kRun, column));
    Words<kWords> greatest{};
#pragma unroll
    for (int row = 0; row < kRun; ++row) {
      const Four four = fours[row * kTileSide / 4];
#pragma unroll
      for (int i = 0; i < kWords; ++i) greatest[i] = greater_magnitudes<T, KeepsNan>(greatest[i], four.words[i]);
    }
    const auto amax = [&](int i) { return amax_in<T>(greatest[i * kWords / 4], i % 2); };
    reinterpret_cast<uint4&>(table.at[warp_index()][column]) = {amax(0), amax(1), amax(2), amax(3)};
  }

  T* elements_;
};

}  // namespace warpsmith::quant
