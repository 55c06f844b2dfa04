#pragma once

// The Hopper GEMM of FP8 operands. Warps 2 and 3 also copy each stage's scales.
//
// The sums and a stage's partial sums fill the registers, so nothing can wait there for its turn to leave. Instead
// each half of a tile leaves while the tensor cores work on something else: the first during the tile's last
// stage, and the second during the next tile's first. Epilogues that need registers run between tiles.
//
// Where a group starts or ends inside a block of scales, the warps zero the rest of that stage, so the weight
// gradient needs no padding.

#include "gemm/sm90/bulk_epilogues.cuh"
#include "gemm/sm90/fp8_loads.cuh"
#include "gemm/sm90/roles.cuh"

namespace warpsmith::sm90 {

template <class Math, int WarpBufferBytes>
struct Fp8Block : Block<Math, WarpBufferBytes, sizeof(typename Math::Scales)> {
  using Stages = Block<Math, WarpBufferBytes, sizeof(typename Math::Scales)>;

  cuda::std::array<typename Math::Scales, Stages::kStages> scales;
  /// Only its `empty` barriers are used. Scales and gathered rows are this block's alone, so their copies do not
  /// wait for the cluster. Every thread that reads scales arrives for itself.
  Ring<Stages::kStages> own;
  std::uint64_t clipped;  ///< For all the multiplying threads.

  __device__ __forceinline__ void initialise(int copying_warps, int cluster) {
    Stages::initialise(copying_warps, cluster);
    own.initialise(1, kMultiplyingWarps * kWarpSize);
    Barrier::init(&clipped, kMultiplyingWarps * kWarpSize);
  }
};

template <class Math, class Epilogue, class Memory>
  requires PieceEpilogue<Epilogue> || TileEpilogue<Epilogue>
class Fp8Multiplier {
 public:
  __device__ __forceinline__ Fp8Multiplier(const Fp8Arguments& arguments, Memory& block, int warp)
      : arguments_(arguments), block_(block), warp_(warp), math_(block.stages.data(), warp) {}

  __device__ __forceinline__ void run() {
    for (take_next();; previous_ = current_) {
      current_ = next_;
      if (current_.multiplies) {
        multiply();
      } else {
        if constexpr (kOverlaps) drain<1>(previous_);
        if (current_.tile.group < 0) break;
        for (int index = 0; index < current_.stages; ++index) release(await_stage(index));
        sums_ = {};
        finish();
      }
    }
    epilogue().close();
  }

 private:
  using Out = Epilogue::Out;
  static constexpr bool kOverlaps = std::is_base_of_v<BulkEpilogue, Epilogue>;

  /// A tile as one warp sees it, with what would take too long to work out when it is needed.
  struct Work {
    Tile tile;
    int stages = 0;
    bool multiplies = false;
    bool plain = false;  ///< Its sums are its results.
  };

  __device__ __forceinline__ void take_next() {
    Tile tile = block_.feed.take(feed_at_);
    const int stages = warp_uniform(stage_count<Math>(tile));
    const bool has_rows = tile.row + (warp_ / 4 * kPanel) < tile.live && tile.column < arguments_.schedule.columns;
    tile.row += warp_ * kWarpRows;
    const bool has_dead_rows = tile.row + kWarpRows > tile.live && tile.live < tile.extent;
    next_ = {tile, stages, warp_uniform(static_cast<int>(has_rows && stages > 0)) != 0,
             !has_dead_rows && !arguments_.adjusts};
  }

  [[nodiscard]] __device__ __forceinline__ Epilogue epilogue() const {
    return {EpilogueBase{arguments_, block_.buffers[warp_].data()}};
  }

  __device__ __forceinline__ void release(int slot) const {
    __syncwarp();
    block_.ring.release_in_cluster(slot, arguments_.schedule.cluster);
    Barrier::arrive(&block_.own.empty[slot]);
    __syncwarp();
  }

  /// Returns the slot of the tile's next stage, once it is ready.
  __device__ __forceinline__ int await_stage(int index) {
    const int slot = at_.slot;
    block_.ring.await_full(at_);
    at_.advance();
    if constexpr (Math::kSumsRows) {
      const int first = Math::lead(current_.tile) - (index * Math::kDepth);
      const int end = lesser(first + current_.tile.depth, Math::kDepth);
      if (first > 0 || end < Math::kDepth) {
        clip_stage(block_.stages[slot], max(first, 0), end, warp_);
        Barrier::arrive(&block_.clipped);
        Barrier::wait(&block_.clipped, clip_phase_);
        clip_phase_ ^= 1U;
      }
    } else if (arguments_.call.gather) {
      cutlass::arch::fence_view_async_shared();  // The tensor cores see ordinary writes only after this.
    }
    return slot;
  }

  /// While one warpgroup promotes, the tensor cores work for the other, with little time to spare. So nothing comes
  /// between a promotion and the next start, not even the loop's branch.
  __device__ __forceinline__ void multiply() {
    HalfSums partial;
    int slot = await_stage(0);
    math_.template start<0>(partial, slot);
    typename Math::Factors factors = math_.factors(block_.scales[slot]);
    Math::template promote<0, true>(sums_[0], partial, factors);
    math_.template start<1>(partial, slot);
    if constexpr (kOverlaps) drain<1>(previous_);
    sums_[1] = {};
    const auto next_stage = [&]<bool IsTail>(std::bool_constant<IsTail>, int index) {
      const int next_slot = await_stage(index);
      const typename Math::Factors next_factors = IsTail ? Math::ones() : math_.factors(block_.scales[next_slot]);
      Math::template promote<1>(sums_[1], partial, factors);
      math_.template start<0, IsTail>(partial, next_slot);
      release(slot);
      slot = next_slot;
      factors = next_factors;
      Math::template promote<0>(sums_[0], partial, factors);
      math_.template start<1, IsTail>(partial, slot);
    };
    const int tail_stages = Math::kHasTail ? arguments_.tail_stages : 0;
#pragma unroll 1
    for (int index = 1; index < current_.stages - tail_stages; ++index) next_stage(std::false_type(), index);
    if constexpr (Math::kHasTail) {
#pragma unroll 1
      for (int index = 0; index < tail_stages; ++index) next_stage(std::true_type(), index);
    }
    if constexpr (kOverlaps) finish();
    Math::template promote<1>(sums_[1], partial, factors);
    release(slot);
    if constexpr (!kOverlaps) finish();
  }

  template <int Half>
  [[nodiscard]] __device__ __forceinline__ static Tile half_of(Tile tile) {
    tile.column += Half * kHalfColumns;
    return tile;
  }

  [[nodiscard]] __device__ __forceinline__ bool is_written(const Tile& tile) const {
    return tile.row < tile.extent && tile.column < arguments_.schedule.columns;
  }

  template <int Half>
  [[nodiscard]] __device__ __forceinline__ HalfSums results(const Work& work) const {
    HalfSums sums = sums_[Half];
    if (__builtin_expect(static_cast<int>(work.plain), 1) != 0) return sums;
    const Tile tile = half_of<Half>(work.tile);
    apply_alpha(arguments_.call, sums, tile);
    if constexpr (!Math::kSumsRows) add_bias<Out>(arguments_.call, sums, tile);
    fill_dead_rows(sums, tile);
    return sums;
  }

  template <int Half>
  [[nodiscard]] __device__ __forceinline__ HalfSums adjusted(Epilogue& out, const Work& work) const {
    HalfSums sums = results<Half>(work);
    out.adjust(sums, half_of<Half>(work.tile));
    return sums;
  }

  template <int Half>
  __device__ __forceinline__ void drain(const Work& work) const {
    const Tile tile = half_of<Half>(work.tile);
    if (!is_written(tile)) return;
    Epilogue out = epilogue();
    out.preview(tile);
    const HalfSums sums = adjusted<Half>(out, work);
#pragma unroll
    for (int piece = 0; piece < kHalfColumns / kPieceColumns<Out>; ++piece) {
      out.write(make_piece<Out>(sums, piece));
      take_steps(out, tile, piece);
    }
  }

  /// The loads of a few steps are in flight together.
  __device__ __forceinline__ static void take_steps(const Epilogue& out, const Tile& tile, int piece) {
    constexpr int kBatch = lesser(Epilogue::kSteps, 4);
#pragma unroll 1
    for (int first = 0; first < Epilogue::kSteps; first += kBatch) {
      cuda::std::array<typename Epilogue::Inputs, kBatch> inputs;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) inputs[i] = out.fetch(tile, first + i);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) out.step(tile, piece, first + i, inputs[i]);
    }
  }

  /// Stores the results that cannot overlap the next tile, then fetches that tile.
  __device__ __forceinline__ void finish() {
    if constexpr (TileEpilogue<Epilogue>) {
      if (is_written(current_.tile)) {
        Epilogue out = epilogue();
        out.preview(current_.tile);
        const Piece first = make_piece<Out>(adjusted<0>(out, current_), 0);
        out.finish(first, make_piece<Out>(adjusted<1>(out, current_), 0), current_.tile);
      }
    } else {
      drain<0>(current_);
      if constexpr (!kOverlaps) drain<1>(current_);
    }
    take_next();
  }

  const Fp8Arguments& arguments_;
  Memory& block_;
  int warp_;
  Math math_;
  cuda::std::array<HalfSums, 2> sums_{};
  Memory::Position at_;
  unsigned clip_phase_ = 0;
  TileFeed::Position feed_at_;
  Work previous_;
  Work current_;
  Work next_;
};

template <class Math, class Epilogue>
__global__ void __launch_bounds__(kThreads, 1) fp8_gemm(const __grid_constant__ Fp8Arguments arguments) {
  using Memory = Fp8Block<Math, Epilogue::kBufferBytes>;
  // Gathering is slow without registers for several addresses at once.
  take_roles<Math, Memory, Math::kScalesColumns ? 40 : 56>(
      arguments, true, [&](Memory& block, int panel) { load_scales_and_rows<Math>(arguments, block, panel); },
      [&](Memory& block, int warp) { Fp8Multiplier<Math, Epilogue, Memory>(arguments, block, warp).run(); });
}

template <class Math, class Epilogue>
void launch_fp8(const Fp8Arguments& arguments, Index blocks, const Target& target) {
  constexpr int kBytes = sizeof(Fp8Block<Math, Epilogue::kBufferBytes>);
  launch<fp8_gemm<Math, Epilogue>>(target, {blocks, kThreads, kBytes, arguments.schedule.cluster}, arguments);
}

template <class Epilogue>
void launch_fp8_product(const Fp8Arguments& arguments, Index blocks, const Target& target) {
  if constexpr (std::is_same_v<typename Epilogue::Out, BFloat16>) {  // fp8_objection lets no other have a tail.
    if (arguments.tail_stages > 0) {
      launch_fp8<Fp8Math<false, false, true>, Epilogue>(arguments, blocks, target);
      return;
    }
  }
  if (arguments.fp8.scales_columns) {
    launch_fp8<Fp8Math<false, true>, Epilogue>(arguments, blocks, target);
  } else {
    launch_fp8<Fp8Math<false, false>, Epilogue>(arguments, blocks, target);
  }
}

}  // namespace warpsmith::sm90
