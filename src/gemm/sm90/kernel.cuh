#pragma once

// The Hopper GEMM of 16-bit operands. `Math` says how a stage is multiplied and `Epilogue` what becomes of the
// sums.

#include "gemm/sm90/bulk_epilogues.cuh"
#include "gemm/sm90/glu_epilogues.cuh"
#include "gemm/sm90/roles.cuh"
#include "gemm/sm90/wgmma.cuh"

namespace warpsmith::sm90 {

template <class Math, class Epilogue, class Memory>
class Multiplier {
 public:
  __device__ __forceinline__ Multiplier(const Arguments& arguments, Memory& block, int warp)
      : arguments_(arguments), block_(block), warp_(warp), drain_(arguments, block.buffers[warp].data()) {}

  __device__ __forceinline__ void run() {
    typename Math::Sums sums{};
    for (TileFeed::Position next;;) {
      Tile tile = block_.feed.take(next);
      int stages = warp_uniform(stage_count<Math>(tile));
      const bool has_rows =
          tile.row + (warp_ / 4 * kPanel) < tile.live && tile.column < arguments_.schedule.columns;
      tile.row += warp_ * kWarpRows;
      drain_.preview(tile);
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
  take_roles<Math, Memory, 56>(
      arguments, static_cast<bool>(arguments.call.gather),
      [&](Memory& block, int panel) { load_by_gather<Math>(arguments.call, block, panel); },
      [&](Memory& block, int warp) { Multiplier<Math, Epilogue, Memory>(arguments, block, warp).run(); });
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
  with_epilogue(arguments.call.epilogue, [&]<Epilogue Kind>(std::integral_constant<Epilogue, Kind>) {
    if constexpr (Kind == Epilogue::kStore || Kind == Epilogue::kAccumulate) {
      launch_storing<T, true, AlongB>(arguments, blocks, target);
    } else if constexpr (Kind == Epilogue::kScatter) {
      const auto launch = arguments.call.out.dtype == DType::kFloat32 ? launch_kernel<Math, ScatterEpilogue<float>>
                                                                      : launch_kernel<Math, ScatterEpilogue<T>>;
      launch(arguments, blocks, target);
    } else if constexpr (Kind == Epilogue::kGlu) {
      launch_kernel<Math, GluEpilogue<T>>(arguments, blocks, target);
    } else if constexpr (Kind == Epilogue::kGluBackward) {
      launch_kernel<Math, GluBackwardEpilogue<T>>(arguments, blocks, target);
    } else {
      static_assert(Kind == Epilogue::kExponentials);
      launch_exponentials(arguments, blocks, target);
    }
  });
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
