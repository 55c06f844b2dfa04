#pragma once

// 128 x 128 values of a source in shared memory, where runs can be read along rows or down columns.

#include <cuda_pipeline_primitives.h>

#include "quant/amax.cuh"
#include "quant/band.cuh"

namespace warpsmith::quant {

/// A word for each run of each line of a tile, as [run][line]. The spare words put neighbours in other banks.
struct alignas(kPacketBytes) RunTable {
  array<array<unsigned, kTileSide + 4>, kTileRuns> at;

  [[nodiscard]] __device__ __forceinline__ unsigned& of_thread(int index) {
    return at[ThreadRuns::run()][ThreadRuns::line(index)];
  }

  /// Gives each group of `lines` the greatest of its entries for each run. The whole block calls it.
  __device__ __forceinline__ void share_among(int lines) {
    auto& four = reinterpret_cast<uint4*>(at[warp_index()].data())[lane_index()];
    unsigned amax = max(max(four.x, four.y), max(four.z, four.w));
    for (int distance = 1; 4 * distance < lines; distance *= 2)
      amax = max(amax, __shfl_xor_sync(kWholeWarp, amax, distance));
    four = {amax, amax, amax, amax};
    __syncthreads();
  }
};

template <class T>
class StagedTile {
 public:
  static constexpr int kBytes = sizeof(T) * kTileSide * kTileSide;

  Corner corner;

  __device__ __forceinline__ StagedTile(void* memory, const Corner& first)
      : corner(first), elements_(static_cast<T*>(memory)) {}

  /// Fills the warp's band, if that can be done by copying alone.
  [[nodiscard]] __device__ __forceinline__ bool copy(const Source& source) const {
    const Matrix& x = source.floats;
    const bool inside = corner.row + kTileSide <= source.rows && corner.column + kTileSide <= source.columns;
    if (!inside || source.gather || !source.aligned) return false;
    constexpr int kRowsAtOnce = kWarpSize / kChunks;
    const int row = (warp_index() * kRun) + (lane_index() / kChunks);
    const int column = lane_index() % kChunks * kLanes;
    const T* from = static_cast<const T*>(x.data) + ((corner.row + row) * x.row_stride) + corner.column + column;
    T* to = at(warp_index(), row % kRun, column);
#pragma unroll
    for (int i = 0; i < kRun; i += kRowsAtOnce, from += kRowsAtOnce * x.row_stride) {
      __pipeline_memcpy_async(to + (i * kTileSide), from, kPacketBytes);
    }
    __pipeline_commit();
    __pipeline_wait_prior(0);
    return true;
  }

  /// Fills the warp's band through a reader. The whole block calls it.
  template <class Reader>
  __device__ __forceinline__ void read(const Source& source) const {
    read_band<Reader, T>(source, corner, [&](int index, const Packet<T, kRun>& packet) {
#pragma unroll
      for (int i = 0; i < packet.kChunks; ++i) chunk(index, i) = packet.chunks[i];
    });
  }

  /// The thread's run in `ThreadRuns::line(index)`, which goes `down` a column or along a row.
  [[nodiscard]] __device__ __forceinline__ Floats<kRun> run(bool down, int index) const {
    if (!down) return row_run(index).floats();
    const T* first = at(ThreadRuns::run(), 0, ThreadRuns::line(index));
    Floats<kRun> values;
#pragma unroll
    for (int i = 0; i < kRun; ++i) values[i] = to_float(first[Index{i} * kTileSide]);
    return values;
  }

  /// The amax of that run along a row.
  template <bool KeepsNan>
  [[nodiscard]] __device__ __forceinline__ unsigned row_amax(int index) const {
    return amax_of<KeepsNan>(row_run(index));
  }

  /// The amax of each run in the warp's band.
  template <bool KeepsNan>
  __device__ __forceinline__ void find_amaxes(bool down, RunTable& table) const {
    if (down) return find_column_amaxes<KeepsNan>(table);
#pragma unroll
    for (int i = 0; i < ThreadRuns::kLines; ++i) table.of_thread(i) = row_amax<KeepsNan>(i);
  }

 private:
  static constexpr int kLanes = kLanesOf<T>;
  static constexpr int kChunks = kTileSide / kLanes;

  /// A row's 16-byte chunks are permuted, so that eight runs of a row, or of a column, lie in different banks.
  /// All the rows of a band have the same order.
  [[nodiscard]] __device__ __forceinline__ T* at(unsigned band, unsigned row, unsigned column) const {
    const unsigned chunk = column / kLanes;
    return elements_ + (band * kRun * kTileSide) + (column ^ ((band ^ (chunk / 8)) * kLanes)) + (row * kTileSide);
  }

  /// A chunk of the thread's run along a row.
  [[nodiscard]] __device__ __forceinline__ uint4& chunk(int index, int part) const {
    return *reinterpret_cast<uint4*>(
        at(warp_index(), ThreadRuns::line_in_band(index), ThreadRuns::step() + (part * kLanes)));
  }

  [[nodiscard]] __device__ __forceinline__ Packet<T, kRun> row_run(int index) const {
    Packet<T, kRun> packet;
#pragma unroll
    for (int i = 0; i < packet.kChunks; ++i) packet.chunks[i] = chunk(index, i);
    return packet;
  }

  template <bool KeepsNan>
  __device__ __forceinline__ void find_column_amaxes(RunTable& table) const {
    constexpr int kWords = sizeof(T);  // Of four columns.
    struct alignas(4 * kWords) Four {
      Words<kWords> words;
    };
    const int column = 4 * lane_index();
    const auto* fours = reinterpret_cast<const Four*>(at(warp_index(), 0, column));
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
