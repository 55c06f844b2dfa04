#pragma once

// The warps that fill the stages: one drives TMA, and two more copy a's rows when they are gathered.

#include <cute/arch/copy_sm80.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "gemm/sm90/block.cuh"

namespace warpsmith::sm90 {

/// Of an operand that a cluster shares, each block loads every other panel for both.
__device__ __forceinline__ void load_panel(const CUtensorMap& map, TmaCoordinates at, void* destination,
                                           std::uint64_t* full, bool shared, int panel, std::uint64_t hint) {
  if (!shared) {
    cute::SM90_TMA_LOAD_4D::copy(&map, full, hint, destination, at.column, at.row, at.third, at.fourth);
  } else if (panel % 2 == static_cast<int>(blockIdx.x % 2)) {
    cute::SM90_TMA_LOAD_MULTICAST_4D::copy(&map, full, 0b11, hint, destination, at.column, at.row, at.third,
                                           at.fourth);
  }
}

__device__ __forceinline__ std::uint64_t tuned_hint(int knob) {
  using H = cute::TMA::CacheHintSm90;
  return static_cast<std::uint64_t>(knob == 0 ? H::EVICT_NORMAL : knob == 1 ? H::EVICT_FIRST : H::EVICT_LAST);
}

template <class Math, class Stage>
__device__ __forceinline__ void load_stage(const Arguments& arguments, const Tile& tile, int k, Stage& stage,
                                           std::uint64_t* full) {
  const GemmCall& call = arguments.call;
  Barrier::arrive_and_expect_tx(full, call.gather ? sizeof(stage.b) : sizeof(stage));
  if (!call.gather) {
#pragma unroll
    for (int panel = 0; panel < kPanelsOfA; ++panel) {
      const int row = tile.row + (panel * kPanel);
      load_panel(arguments.a,
                 Math::kSumsRows ? in_run(tile.start, tile.depth, k, row) : in_run(tile.start, tile.live, row, k),
                 &stage.a[panel], full, tile.shared == Shared::kA, panel, tuned_hint(arguments.tune[2]));
    }
  }
#pragma unroll
  for (int panel = 0; panel < Math::kColumns / kPanel; ++panel) {
    const int column = call.source(tile.column + (panel * kPanel)).first;
    const TmaCoordinates weights =
        Math::kAlongB ? in_batch(tile.group, column, k) : in_batch(tile.group, k, column);
    load_panel(arguments.b, Math::kSumsRows ? in_run(tile.start, tile.depth, k, column) : weights, &stage.b[panel],
               full, tile.shared == Shared::kB, panel, tuned_hint(arguments.tune[3]));
  }
}

template <class Math, class Memory>
__device__ __forceinline__ void load_by_tma(const Arguments& arguments, Memory& block) {
  TileFeed::Position next;
  typename Memory::Position at;
  for (Tile tile = block.feed.take(next); tile.group >= 0; tile = block.feed.take(next)) {
    for (int k = 0; k < tile.depth; k += Math::kDepth) {
      block.ring.await_empty(at);
      if (cute::elect_one_sync() != 0) {
        load_stage<Math>(arguments, tile, k, block.stages[at.slot], &block.ring.full[at.slot]);
      }
      at.advance();
    }
  }
}

/// The rows of `a` behind a panel's 64 lines, two in each lane.
class GatheredLines {
 public:
  __device__ __forceinline__ GatheredLines(const GemmCall& call, int start, int first, int count) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int line = first + (32 * half) + lane_index();
      rows_[half] = line < count ? call.gather.at<std::int32_t>(start + line) : -1;
    }
  }

  /// Starts to copy 128 bytes of each row from `column` on, swizzled as TMA would.
  template <class T>
  __device__ __forceinline__ void copy(const Matrices& a, int column, char* panel) const {
    const int piece = lane_index() % 8;
    const int own_column = column + (piece * 16 / static_cast<int>(sizeof(T)));
    const unsigned rows = own_column < a.columns ? a.rows : 0;
    const char* const source = reinterpret_cast<const char*>(static_cast<const T*>(a.data) + own_column);
    const auto pitch = static_cast<unsigned>(a.row_stride * sizeof(T));
#pragma unroll
    for (int first = 0; first < kPanel; first += 4) {
      const int line = (first % 8) + (lane_index() / 8);
      const unsigned row = __shfl_sync(0xFFFFFFFFU, rows_[first / 32], (first % 32) + (lane_index() / 8));
      const int offset = (first / 8 * 1024) + (line * 128) + ((piece ^ line) * 16);
      cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<uint4>::copy(
          *reinterpret_cast<const uint4*>(source + (std::uint64_t{row} * pitch)),
          *reinterpret_cast<uint4*>(panel + offset), row < rows);
    }
  }

 private:
  cuda::std::array<int, 2> rows_;
};

template <class Math, class Memory>
__device__ __forceinline__ void load_by_gather(const GemmCall& call, Memory& block, int panel) {
  using T = Math::Element;
  TileFeed::Position next;
  typename Memory::Position at;
  for (Tile tile = block.feed.take(next); tile.group >= 0; tile = block.feed.take(next)) {
    const int row = tile.row + (panel * kPanel);
    GatheredLines lines(call, tile.start, Math::kSumsRows ? 0 : row, Math::kSumsRows ? tile.depth : tile.live);
    for (int k = 0; k < tile.depth; k += Math::kDepth) {
      const GatheredLines current = lines;
      if constexpr (Math::kSumsRows) lines = GatheredLines(call, tile.start, k + Math::kDepth, tile.depth);
      block.ring.await_empty(at);
      if (row < tile.live)
        current.copy<T>(call.a, Math::kSumsRows ? row : k, block.stages[at.slot].a[panel].data());
      cutlass::arch::cpasync_barrier_arrive_noinc(&block.ring.full[at.slot]);
      at.advance();
    }
  }
  cute::cp_async_wait<0>();
}

}  // namespace warpsmith::sm90
