#pragma once

// The Hopper GEMM: one persistent block on each SM, alone or in a cluster of two.
//
// Warp 0 finds tiles, warp 1 drives TMA, warps 2 and 3 gather, and two warpgroups multiply 64 rows each. `Math`
// says how a stage is multiplied and `Epilogue` what becomes of the sums; the rest is common to all.

#include <cutlass/arch/reg_reconfig.h>

#include "device/launch.cuh"
#include "gemm/sm90/bulk_epilogues.cuh"
#include "gemm/sm90/glu_epilogues.cuh"
#include "gemm/sm90/loads.cuh"
#include "gemm/sm90/wgmma.cuh"

namespace warpsmith::sm90 {

inline constexpr int kServingWarps = 4;
inline constexpr int kThreads = 32 * (kServingWarps + kMultiplyingWarps);

template <class Math, class Epilogue, class Memory>
class Multiplier {
 public:
  __device__ __forceinline__ Multiplier(const Arguments& arguments, Memory& block, int warp)
      : arguments_(arguments), block_(block), warp_(warp), drain_(arguments, block.buffers[warp].data()) {}

  __device__ __forceinline__ void run() {
    typename Math::Sums sums{};
    for (TileFeed::Position next;;) {
      Tile tile = block_.feed.take(next);
      int stages = warp_uniform((tile.depth + Math::kDepth - 1) / Math::kDepth);
      const bool has_rows =
          tile.row + (warp_ / 4 * kPanel) < tile.live && tile.column < arguments_.schedule.columns;
      tile.row += warp_ * kWarpRows;
      drain_.epilogue().preview(tile);
      if (warp_uniform(static_cast<int>(has_rows && stages > 0)) != 0) {
        multiply(sums, stages);
        stages = 0;
      }
      while (stages > 0 || drain_.busy()) {  // A warpgroup without rows only lets the stages pass.
        if (stages-- > 0) {
          block_.ring.await_full(at_);
          release(at_.slot);
          at_.advance();
        }
        if (drain_.busy()) drain_.step(drain_.fetch());
      }
      if (tile.group < 0) break;
      drain_.accept(sums, tile);
    }
    drain_.epilogue().close();
  }

 private:
  __device__ __forceinline__ void release(int slot) const {
    block_.ring.release_in_cluster(slot, arguments_.schedule.cluster);
  }

  __device__ __forceinline__ void multiply(Math::Sums& sums, int stages) {
    int previous = 0;
    int index = 0;
    int credit = warp_ < 4 ? stages - 1 : stages / 2;  // The warpgroups take their steps in turn.
#pragma unroll 1
    do {
      block_.ring.await_full(at_);
      // Gathered rows are ordinary writes, which the tensor cores see only after a fence.
      if (arguments_.call.gather) cutlass::arch::fence_view_async_shared();
      const bool due = drain_.due(stages, credit);
      typename Epilogue::Inputs inputs{};
      if (due) inputs = drain_.fetch();
      const auto& stage = block_.stages[at_.slot];
      Math::start(sums, cute::cast_smem_ptr_to_uint(&stage.a[warp_ / 4]), cute::cast_smem_ptr_to_uint(&stage.b),
                  index == 0);
      Math::await_previous();
      if (index > 0) release(previous);
      previous = at_.slot;
      at_.advance();
      if (due) drain_.step(inputs);
    } while (++index < stages);
    Math::await_all(sums);
    release(previous);
  }

  const Arguments& arguments_;
  Memory& block_;
  int warp_;
  Drain<Math, Epilogue> drain_;
  Memory::Position at_;
};

template <class Math, class Epilogue>
__global__ void __launch_bounds__(kThreads, 1) hopper_gemm(const __grid_constant__ Arguments arguments) {
  using Memory = Block<Math, Epilogue::kBufferBytes>;
  extern __shared__ __align__(1024) char shared[];  // NOLINT(modernize-avoid-c-arrays)
  Memory& block = *reinterpret_cast<Memory*>(shared);
  const TileSchedule& schedule = arguments.schedule;
  const int gathering_warps = arguments.call.gather ? kPanelsOfA : 0;
  if (threadIdx.x == 0) {
    block.ring.initialise(1 + (32 * gathering_warps), kMultiplyingWarps * schedule.cluster);
    block.feed.initialise(1 + gathering_warps + kMultiplyingWarps);
    cutlass::arch::fence_barrier_init();
  }
  cute::cluster_sync();

  const int warp = warp_uniform(warp_index());
  if (warp < kServingWarps) {
    cutlass::arch::warpgroup_reg_dealloc<56>();
    if (warp == 0) {
      block.feed.supply(schedule, arguments.counter);
    } else if (warp == 1) {
      load_by_tma<Math>(arguments, block);
    } else if (gathering_warps > 0) {
      load_by_gather<Math>(arguments.call, block, warp - 2);
    }
  } else {
    cutlass::arch::warpgroup_reg_alloc<224>();
    Multiplier<Math, Epilogue, Memory>(arguments, block, warp - kServingWarps).run();
  }
  cute::cluster_sync();  // The other block may still be arriving at this one's barriers.
}

template <class Math, class Epilogue>
void launch_kernel(const Arguments& arguments, Index blocks, const Target& target) {
  constexpr int kBytes = sizeof(Block<Math, Epilogue::kBufferBytes>);
  launch<hopper_gemm<Math, Epilogue>>(target, {blocks, kThreads, kBytes, arguments.schedule.cluster}, arguments);
}

template <class T, bool AlongA, bool AlongB, class Out = T>
void launch_storing(const Arguments& arguments, Index blocks, const Target& target) {
  using Store = StoreEpilogue<Out, !AlongA>;
  if (arguments.schedule.tile_columns == 128) {
    launch_kernel<Wgmma<T, 128, AlongA, AlongB>, Store>(arguments, blocks, target);
  } else {
    launch_kernel<Wgmma<T, 256, AlongA, AlongB>, Store>(arguments, blocks, target);
  }
}

template <class T, bool AlongB>
void launch_product(const Arguments& arguments, Index blocks, const Target& target) {
  using Math = Wgmma<T, 256, true, AlongB>;
  const GemmCall& call = arguments.call;
  if (call.epilogue == Epilogue::kGlu) {
    launch_kernel<Math, GluEpilogue<T>>(arguments, blocks, target);
  } else if (call.epilogue == Epilogue::kGluBackward) {
    launch_kernel<Math, GluBackwardEpilogue<T>>(arguments, blocks, target);
  } else if (call.epilogue == Epilogue::kStore) {
    launch_storing<T, true, AlongB>(arguments, blocks, target);
  } else if (call.out.dtype == DType::kFloat32) {
    launch_kernel<Math, ScatterEpilogue<float>>(arguments, blocks, target);
  } else {
    launch_kernel<Math, ScatterEpilogue<T>>(arguments, blocks, target);
  }
}

template <class T>
void launch_gemm(const Arguments& arguments, Index blocks, const Target& target) {
  const GemmCall& call = arguments.call;
  if (call.sums_rows && call.out.dtype == DType::kFloat32) {
    launch_storing<T, false, false, float>(arguments, blocks, target);
  } else if (call.sums_rows && call.out.dtype == DType::kFloat16) {
    launch_storing<T, false, false, Float16>(arguments, blocks, target);
  } else if (call.sums_rows) {
    launch_storing<T, false, false>(arguments, blocks, target);
  } else if (call.b.column_major()) {
    launch_product<T, true>(arguments, blocks, target);
  } else {
    launch_product<T, false>(arguments, blocks, target);
  }
}

}  // namespace warpsmith::sm90
