#pragma once

// What becomes of a part's sums in the kernel of few rows. Each warp takes every eighth row.

#include <cuda/atomic>

#include "gemm/row_epilogue.hpp"
#include "gemm/scaled/few_rows_block.cuh"

namespace warpsmith::scaled::few {

static_assert(kTileColumns == RowEpilogue<>::kColumns && kTileColumns == 4 * kWarpSize);

/// `call` is a copy, which no store can change, so that what is the same for all elements is worked out once.
template <Epilogue Kind>
__device__ __forceinline__ void finish_rows_as(GemmCall call, const Tile& tile, int rows, const Block& block) {
  call.epilogue = Kind;
  call.sums_rows = false;
  call.out_pointers = {};
  call.residual = {};
  call.glu.activation = Activation::kSilu;
  call.glu.gate_scale = 1;
#pragma unroll 1
  for (int m = warp_index(); m < rows; m += kWarps) {
    const RowEpilogue epilogue(call, tile, m, block.sums[0][m].data());
    const float dot = epilogue.finish(lane_index(), kWarpSize);
    if constexpr (Kind == Epilogue::kGluBackward) {
      const float total = LaneGroup<kWarpSize>{}.sum(dot);
      if (lane_index() == 0) epilogue.store_dot(total);
    }
  }
}

inline __device__ __noinline__ void finish_rows(const GemmCall& call, const Tile tile, int rows,
                                                const Block& block) {
  if (call.epilogue == Epilogue::kGlu) {
    finish_rows_as<Epilogue::kGlu>(call, tile, rows, block);
  } else if (call.epilogue == Epilogue::kScatter) {
    finish_rows_as<Epilogue::kScatter>(call, tile, rows, block);
  } else if (call.epilogue == Epilogue::kStore) {
    finish_rows_as<Epilogue::kStore>(call, tile, rows, block);
  } else {
    finish_rows_as<Epilogue::kGluBackward>(call, tile, rows, block);
  }
}

/// A lane has four neighbouring columns.
class Finisher {
 public:
  __device__ __forceinline__ Finisher(const Arguments& arguments, const Part& part, Block& block)
      : arguments_(arguments), part_(part), block_(block), rows_(part.rows) {}

  /// By the whole block.
  __device__ __forceinline__ void run() {
    each_row([&](int i, int m) { sums_[i] = plus(staged(0, m), staged(1, m)); });
    if (part_.splits > 1 && !join_splits()) return;
    if (arguments_.stores_plainly && !part_.tile.poisoned) {
      store_plainly();
      return;
    }
    each_row([&](int i, int m) { staged(0, m) = sums_[i]; });
    __syncwarp();
    finish_rows(arguments_.call, part_.tile, rows_, block_);
  }

 private:
  static constexpr int kEach = kTileRows / kWarps;

  static __device__ __forceinline__ float4 plus(float4 x, float4 y) {
    return {x.x + y.x, x.y + y.y, x.z + y.z, x.w + y.w};
  }

  template <class Body>
  __device__ __forceinline__ void each_row(const Body& body) const {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (const int m = (i * kWarps) + warp_index(); m < rows_) body(i, m);
    }
  }

  [[nodiscard]] __device__ __forceinline__ float4& staged(int half, int m) const {
    return reinterpret_cast<float4*>(block_.sums[half][m].data())[lane_index()];
  }

  /// Whether this is the last of its tile's parts to arrive. That one adds them all up, in their own order.
  __device__ __forceinline__ bool join_splits() {
    constexpr int kPart = kTileRows * kWarpSize;
    const int first = part_.number & -part_.splits;
    float4* const saved = arguments_.saved_sums + threadIdx.x;
    each_row([&](int i, int /*m*/) { saved[(part_.number * kPart) + (i * kThreads)] = sums_[i]; });
    __syncthreads();
    const cuda::atomic_ref<int, cuda::thread_scope_device> arrivals(arguments_.arrivals[first]);
    const bool last = threadIdx.x == 0 && arrivals.fetch_add(1, cuda::memory_order_acq_rel) == part_.splits - 1;
    if (__syncthreads_or(static_cast<int>(last)) == 0) return false;
    sums_ = {};
#pragma unroll 1
    for (int number = first; number < first + part_.splits; number += 2) {
      array<array<float4, 2>, kEach> addends{};
      each_row([&](int i, int /*m*/) {
        const float4* const one = &saved[(number * kPart) + (i * kThreads)];
        addends[i] = {one[0], one[kPart]};
      });
#pragma unroll
      for (int i = 0; i < kEach; ++i) sums_[i] = plus(sums_[i], plus(addends[i][0], addends[i][1]));
    }
    return true;
  }

  __device__ __forceinline__ void store_plainly() const {
    const GemmCall& call = arguments_.call;
    const Tile& tile = part_.tile;
    const int column = tile.column + (4 * lane_index());
    if (column >= call.b.columns) return;
    const bool live = tile.row < tile.live;
    const float alpha = call.alpha.of(tile.group);
    Floats<4> bias{-0.0F, -0.0F, -0.0F, -0.0F};
    if (call.bias) {
#pragma unroll
      for (int j = 0; j < 4; ++j) bias[j] = to_float(*call.bias.at<BFloat16>(tile.group, column + j));
    }
    auto* const first = call.out.at<BFloat16>(tile.start + tile.row + warp_index(), column);
    each_row([&](int i, int /*m*/) {
      const auto [x, y, z, w] = sums_[i];
      const uint2 words{pack<BFloat16>((alpha * x) + bias[0], (alpha * y) + bias[1]),
                        pack<BFloat16>((alpha * z) + bias[2], (alpha * w) + bias[3])};
      *reinterpret_cast<uint2*>(first + (call.out.row_stride * kWarps * i)) = live ? words : uint2{};
    });
  }

  const Arguments& arguments_;
  const Part& part_;
  Block& block_;
  int rows_;
  array<float4, kEach> sums_{};
};

}  // namespace warpsmith::scaled::few
