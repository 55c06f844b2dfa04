#pragma once

// The warps that fill the stages: one drives TMA, and two more copy a's rows when they are gathered.

#include <cute/arch/copy_sm80.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "gemm/sm90/block.cuh"

namespace warpsmith::sm90 {

template <class Math>
__device__ __forceinline__ int stage_count(const Tile& tile) {
  return (Math::lead(tile) + tile.depth + Math::kDepth - 1) / Math::kDepth;
}

/// In an operand of a weight gradient, the panel from `side` on at depth `k`.
template <class Math>
__device__ __forceinline__ TmaCoordinates in_summed_rows(const Tile& tile, int side, int k) {
  if constexpr (Math::kAlongA) return in_batch(0, side, tile.start - Math::lead(tile) + k);
  return in_run(tile.start, tile.depth, k, side);
}

/// Of an operand that a cluster shares, each block loads every other panel for both.
__device__ __forceinline__ void load_panel(const CUtensorMap& map, TmaCoordinates at, void* destination,
                                           std::uint64_t* full, bool shared, int panel) {
  constexpr auto kHint = static_cast<std::uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
  if (!shared) {
    cute::SM90_TMA_LOAD_4D::copy(&map, full, kHint, destination, at.column, at.row, at.third, at.fourth);
  } else if (panel % 2 == static_cast<int>(blockIdx.x % 2)) {
    cute::SM90_TMA_LOAD_MULTICAST_4D::copy(&map, full, 0b11, kHint, destination, at.column, at.row, at.third,
                                           at.fourth);
  }
}

template <class Math, class Stage>
__device__ __forceinline__ void load_stage(const Arguments& arguments, const Tile& tile, int k, Stage& stage,
                                           std::uint64_t* full) {
  const GemmCall& call = arguments.call;
  // A warpgroup with no live rows never reads its panel.
  const int panels_of_a =
      call.gather ? 0 : lesser(kPanelsOfA, (max(tile.live - tile.row, 0) + kPanel - 1) / kPanel);
  Barrier::arrive_and_expect_tx(full, sizeof(stage.b) + (panels_of_a * sizeof(stage.a[0])));
#pragma unroll
  for (int panel = 0; panel < kPanelsOfA; ++panel) {
    const int row = tile.row + (panel * kPanel);
    if (panel == panels_of_a) break;
    load_panel(arguments.a,
               Math::kSumsRows ? in_summed_rows<Math>(tile, row, k) : in_run(tile.start, tile.live, row, k),
               &stage.a[panel], full, tile.shared == Shared::kA, panel);
  }
#pragma unroll
  for (int panel = 0; panel < Math::kColumns / kPanel; ++panel) {
    const int column = call.source(tile.column + (panel * kPanel)).first;
    const TmaCoordinates weights =
        Math::kAlongB ? in_batch(tile.group, column, k) : in_batch(tile.group, k, column);
    load_panel(arguments.b, Math::kSumsRows ? in_summed_rows<Math>(tile, column, k) : weights, &stage.b[panel],
               full, tile.shared == Shared::kB, panel);
  }
}

template <class Math, class Memory>
__device__ __forceinline__ void load_by_tma(const Arguments& arguments, Memory& block) {
  if (cute::elect_one_sync() != 0) {
    if (!arguments.call.gather) cute::prefetch_tma_descriptor(&arguments.a);
    cute::prefetch_tma_descriptor(&arguments.b);
  }
  TileFeed::Position next;
  typename Memory::Position at;
  for (Tile tile = block.feed.take(next); tile.group >= 0; tile = block.feed.take(next)) {
    for (int k = 0; k < Math::lead(tile) + tile.depth; k += Math::kDepth) {
      block.ring.await_empty(at);
      if (cute::elect_one_sync() != 0) {
        load_stage<Math>(arguments, tile, k, block.stages[at.slot], &block.ring.full[at.slot]);
      }
      at.advance();
    }
  }
}

/// Starts a copy to a shared address. CuTe's form of this takes more instructions, and the warps that copy are
/// bound by theirs.
template <int Bytes>
__device__ __forceinline__ void copy_or_zero(unsigned to, const void* from, bool copies) {
#define WS_COPY(cache)                                                         \
  asm volatile("{ .reg .pred p; setp.eq.b32 p, %2, 0; cp.async." cache         \
               ".shared.global.L2::128B [%0], [%1], %3, p; }"                  \
               :                                                               \
               : "r"(to), "l"(from), "r"(static_cast<int>(copies)), "n"(Bytes) \
               : "memory")
  if constexpr (Bytes == 16) WS_COPY("cg");
  if constexpr (Bytes < 16) WS_COPY("ca");
#undef WS_COPY
}

/// The rows of `a` behind a panel's 64 lines. Eight lanes copy a line, and know the rows of every fourth one.
template <class T>
class GatheredLines {
 public:
  __device__ __forceinline__ GatheredLines(const GemmCall& call, int start, int first, int count) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int line = first + (32 * half) + (lane_index() % 8 * 4) + (lane_index() / 8);
      rows_[half] = line < count ? call.gather.at<std::int32_t>(start + line) : -1;
    }
  }

  using Rows = cuda::std::array<unsigned, kPanel / 4>;

  /// The rows that this lane helps to copy.
  [[nodiscard]] __device__ __forceinline__ Rows own_rows() const {
    Rows rows;
#pragma unroll
    for (int i = 0; i < kPanel / 4; ++i) rows[i] = __shfl_sync(kWholeWarp, rows_[i / 8], i % 8, 8);
    return rows;
  }

  /// Starts to copy 128 bytes of each from `column` on, swizzled as TMA would.
  __device__ __forceinline__ static void copy(const Matrices& a, const Rows& rows, int column, char* panel) {
    const int piece = lane_index() % 8;
    const int own_column = column + (piece * 16 / static_cast<int>(sizeof(T)));
    const unsigned valid = own_column < a.columns ? a.rows : 0;
    const auto* in_first_row = reinterpret_cast<const char*>(static_cast<const T*>(a.data) + own_column);
    unsigned pitch = a.row_stride * sizeof(T);
    asm("" : "+r"(pitch), "+l"(in_first_row));  // Hides what they are made of, which shortens each address's sum.
    const unsigned first = cute::cast_smem_ptr_to_uint(panel);
#pragma unroll
    for (int i = 0; i < kPanel / 4; ++i) {
      const int line = (i % 2 * 4) + (lane_index() / 8);
      const int offset = (i / 2 * 1024) + (line * 128) + ((piece ^ line) * 16);
      copy_or_zero<16>(first + offset, in_first_row + (std::uint64_t{rows[i]} * pitch), rows[i] < valid);
    }
  }

 private:
  cuda::std::array<unsigned, 2> rows_;
};

template <class Math, class Memory>
__device__ __forceinline__ void load_by_gather(const GemmCall& call, Memory& block, int panel) {
  using Lines = GatheredLines<typename Math::Element>;
  TileFeed::Position next;
  typename Memory::Position at;
  for (Tile tile = block.feed.take(next); tile.group >= 0; tile = block.feed.take(next)) {
    const int row = tile.row + (panel * kPanel);
    Lines lines(call, tile.start, Math::kSumsRows ? 0 : row, Math::kSumsRows ? tile.depth : tile.live);
    typename Lines::Rows rows = lines.own_rows();
    for (int k = 0; k < tile.depth; k += Math::kDepth) {
      if constexpr (Math::kSumsRows) lines = Lines(call, tile.start, k + Math::kDepth, tile.depth);
      block.ring.await_empty(at);
      if (row < tile.live)
        Lines::copy(call.a, rows, Math::kSumsRows ? row : k, block.stages[at.slot].a[panel].data());
      cutlass::arch::cpasync_barrier_arrive_noinc(&block.ring.full[at.slot]);
      at.advance();
      if constexpr (Math::kSumsRows) rows = lines.own_rows();
    }
  }
  cute::cp_async_wait<0>();
}

}  // namespace warpsmith::sm90
