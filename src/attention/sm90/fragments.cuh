#pragma once

// A warpgroup's products, and the 64-row accumulators that they leave in its registers.

#include <cute/arch/copy_sm90.hpp>

#include "attention/sm90/block.cuh"
#include "device/packet.cuh"
#include "device/quad.cuh"
#include "device/sm90/wgmma.cuh"

namespace warpsmith::attention {

using sm90::fence;

/// A thread has two rows, and two adjacent columns in each eight.
template <int Columns>
using Accumulator = cuda::std::array<float, Columns / 2>;
/// An accumulator rounded to 16 bits, which is the left operand of a later product.
template <int Columns>
using Fragments = cuda::std::array<std::uint32_t, Columns / 4>;
/// A value for each of the thread's rows.
template <class T>
using ByRow = cuda::std::array<T, 2>;

/// Which of the thread's rows holds element `i`.
__device__ __forceinline__ constexpr int half_of(int i) { return i / 2 % 2; }
__device__ __forceinline__ int row_of(int half) {
  return (warp_index() % 4 * 16) + (lane_index() / 4) + (half * 8);
}
__device__ __forceinline__ int column_of(int i) { return (i / 4 * 8) + (i % 2) + (lane_index() % 4 * 2); }

/// Starts to add a · bᵀ to `result`, or to replace it, for as many rows of b from `first_row` on as it has columns.
template <class T, std::size_t Count, class A, class B>
__device__ __forceinline__ void start_scores(cuda::std::array<float, Count>& result, const A& a, const B& b,
                                             bool replace, int first_row = 0) {
  static_assert(A::kColumns == B::kColumns && A::kRows == kTile && 2 * Count <= B::kRows);
  const unsigned b_address = b.address() + (first_row * B::kLineBytes);

  cute::warpgroup_arrive();
#pragma unroll
  for (int step = 0; step < A::kColumns / 16; ++step) {
    sm90::WgmmaInstruction<T, 2 * Count, true, true>::issue(
        result, replace && step == 0, sm90::descriptor<true, B::kPanelBytes>(b_address, step),
        sm90::descriptor<true, A::kPanelBytes>(a.address(), step));
  }
  cute::warpgroup_commit_batch();
}

/// Starts to add weights · b to `sum`, or to replace it.
template <class T, class B>
__device__ __forceinline__ void start_weighted_sum(Accumulator<B::kColumns>& sum, Fragments<B::kRows>& weights,
                                                   const B& b, bool replace = false) {
  fence(weights);
  fence(sum);
  cute::warpgroup_arrive();
#pragma unroll
  for (int step = 0; step < B::kRows / 16; ++step) {
    sm90::WgmmaInstruction<T, B::kColumns, true, false>::issue(
        sum, replace && step == 0, sm90::descriptor<false, B::kPanelBytes>(b.address(), step), weights[4 * step],
        weights[(4 * step) + 1], weights[(4 * step) + 2], weights[(4 * step) + 3]);
  }
  cute::warpgroup_commit_batch();
}

/// Waits until only the last `Pending` products are under way. `results` are those of the others.
template <int Pending, class... Results>
__device__ __forceinline__ void await_products(Results&... results) {
  cute::warpgroup_wait<Pending>();
  (fence(results), ...);
}

/// The elements' products, rounded.
template <class T, std::size_t Count>
__device__ __forceinline__ Fragments<2 * Count> weighted(const cuda::std::array<float, Count>& a,
                                                         const cuda::std::array<float, Count>& b) {
  Fragments<2 * Count> result;
#pragma unroll
  for (std::size_t i = 0; i < Count; i += 2) result[i / 2] = pack<T>(a[i] * b[i], a[i + 1] * b[i + 1]);
  return result;
}

/// Stores the rows that lie within `tokens`, each times its factor. The four lanes of a row first trade columns, so
/// that each writes 16 bytes at a time.
template <class T, std::size_t Count>
__device__ __forceinline__ void store_rows(const cuda::std::array<float, Count>& values, ByRow<float> factors,
                                           const HeadTensor& to, const Seat& seat, int tokens, int width) {
  const int own_column = lane_index() % 4 * 8;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int token = seat.token + row_of(half);
    T* const row = static_cast<T*>(to.data) + to.offset(seat.batch, seat.head, token) + own_column;
    const int room = token < tokens ? width - own_column : 0;
#pragma unroll
    for (int column = 0; column < 2 * static_cast<int>(Count); column += 32) {
      cuda::std::array<std::uint32_t, 4> words;
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        const int i = (column / 2) + (4 * word) + (2 * half);
        words[word] = pack<T>(values[i] * factors[half], values[i + 1] * factors[half]);
      }
      transpose_in_quad(words);
      if (column < room) *reinterpret_cast<uint4*>(row + column) = {words[0], words[1], words[2], words[3]};
    }
  }
}

/// Writes the warp's rows, each times its factor, over its own rows of a resident tile.
template <class T, std::size_t Count, class Tile>
__device__ __forceinline__ void stage_rows(const cuda::std::array<float, Count>& values, ByRow<float> factors,
                                           Tile& tile) {
  const int line = (warp_index() % 4 * 16) + (lane_index() % 16);
  const int own_piece = (lane_index() / 16) ^ (lane_index() % 8);
#pragma unroll
  for (int i = 0; i < static_cast<int>(Count); i += 8) {
    const auto word = [&](int j) {
      return pack<T>(values[i + j] * factors[half_of(j)], values[i + j + 1] * factors[half_of(j)]);
    };
    const int offset = (i / 32 * Tile::kPanelBytes) + (line * Tile::kLineBytes) + (((i % 32 / 4) ^ own_piece) * 16);
    cute::SM90_U32x4_STSM_N::copy(word(0), word(2), word(4), word(6),
                                  *reinterpret_cast<cute::uint128_t*>(&tile.bytes[offset]));
  }
}

/// Where a result goes: `tokens` and `width` are the tensor's.
struct Destination {
  const HeadTensor& tensor;
  int tokens;
  int width;
};

template <class T, Tiling Tiles, std::size_t Count, class Tile>
__device__ __forceinline__ void write_result(const cuda::std::array<float, Count>& values, ByRow<float> factors,
                                             Tile& resident, const Seat& seat, const Destination& to) {
  if constexpr (Tiles.stages_results()) {
    stage_rows<T>(values, factors, resident);
  } else {
    store_rows<T>(values, factors, to.tensor, seat, to.tokens, to.width);
  }
}

}  // namespace warpsmith::attention
