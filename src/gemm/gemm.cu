// The portable kernel: any strides and alignment, with mma.sync for 16-bit operands and FMAs for float32.
//
// A block of eight warps takes tiles of 128 x 128. Operands pass through a ring of stages in shared memory, filled
// by cp.async where their 16-byte pieces are whole and aligned. The accumulators then go through the same memory,
// so that the epilogue reads and writes whole rows.

#include <cuda_pipeline_primitives.h>

#include <cuda/std/array>

#include "device/launch.cuh"
#include "device/tile_cursor.cuh"
#include "device/warp.cuh"
#include "gemm/plan.hpp"
#include "gemm/portable_loads.cuh"
#include "gemm/row_epilogue.hpp"

namespace warpsmith {
namespace {

using namespace portable;

static_assert(kSide == RowEpilogue<>::kColumns);
constexpr int kStages = 4;
constexpr int kStepBlocks = 3;
constexpr int kSumsPitch = kSide + 4;
constexpr int kOperandBytes = kSide * (64 + 16);
constexpr int kSharedBytes = std::max(kStages * 2 * kOperandBytes, kSide * kSumsPitch * 4);

/// Each warp holds 32 by 64 of the tile's accumulators, as 2 by 8 of mma's results.
template <class T>
class Sums {
 public:
  template <bool AlongA, bool AlongB>
  __device__ __forceinline__ void add(Staged<T, AlongA> a, Staged<T, AlongB> b) {
#pragma unroll
    for (int k = 0; k < a.kDepth; k += 16) {
      const array<Words<4>, 2> left{a.template fragment<true>(top(), k), a.template fragment<true>(top() + 16, k)};
#pragma unroll
      for (int j = 0; j < 8; j += 2) {
        const Words<4> right = b.template fragment<false>(leftmost() + (8 * j), k);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int half = i % 2 * 2;
          mma(values_[(i / 2 * 8) + j + (i % 2)], left[i / 2], right[half], right[half + 1]);
        }
      }
    }
  }

  /// Calls `body(row, column, value)` for each of this thread's accumulators.
  template <class Body>
  __device__ __forceinline__ void for_each(const Body& body) const {
    const int lane = lane_index();
#pragma unroll
    for (int i = 0; i < 64; ++i) {
      const int row = top() + (i / 32 * 16) + (i % 4 / 2 * 8) + (lane / 4);
      body(row, leftmost() + (i / 4 % 8 * 8) + (lane % 4 * 2) + (i % 2), values_[i / 4][i % 4]);
    }
  }

 private:
  __device__ __forceinline__ static int top() { return static_cast<int>(threadIdx.x / 64 * 32); }
  __device__ __forceinline__ static int leftmost() { return static_cast<int>(threadIdx.x / 32 % 2 * 64); }

  __device__ __forceinline__ static void mma(Floats<4>& c, const Words<4>& a, std::uint32_t b0, std::uint32_t b1) {
#define WS_MMA(type)                                                         \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
    if constexpr (std::is_same_v<T, BFloat16>) {  // NOLINT(bugprone-branch-clone)
      WS_MMA("bf16");
    } else {
      WS_MMA("f16");
    }
#undef WS_MMA
  }

  array<Floats<4>, 16> values_{};
};

/// Each thread holds every sixteenth row and column.
template <>
class Sums<float> {
 public:
  template <bool AlongA, bool AlongB>
  __device__ __forceinline__ void add(Staged<float, AlongA> a, Staged<float, AlongB> b) {
    // A step is summed by itself first, which leaves a long sum a fraction of the rounding error.
#pragma unroll
    for (int first = 0; first < 64; first += 16) {
      cuda::std::array<float, 16> partial{};
#pragma unroll 4
      for (int k = 0; k < a.kDepth; ++k) {
#pragma unroll
        for (int i = 0; i < 16; ++i) partial[i] += *a.at(row(first + i), k) * *b.at(column(i), k);
      }
#pragma unroll
      for (int i = 0; i < 16; ++i) values_[first + i] += partial[i];
    }
  }

  template <class Body>
  __device__ __forceinline__ void for_each(const Body& body) const {
#pragma unroll
    for (int i = 0; i < 64; ++i) body(row(i), column(i), values_[i]);
  }

 private:
  __device__ __forceinline__ static int row(int i) { return (i / 8 * 16) + static_cast<int>(threadIdx.x / 16); }
  __device__ __forceinline__ static int column(int i) { return (i % 8 * 16) + static_cast<int>(threadIdx.x % 16); }

  cuda::std::array<float, 64> values_{};
};

/// How a call's tiles are finished.
struct Finish {
  /// A weight gradient whose result is stored by columns is finished as its transpose, which this then describes.
  GemmCall call;
  bool transposes;
  bool is_wide;
};

/// Leaves the tile's accumulators in `shared`.
template <class T, bool AlongA, bool AlongB, bool Segmented>
__device__ __forceinline__ void multiply_tile(const GemmCall& call, const Tile& tile, bool transposes,
                                              char* shared) {
  using Loader = TileLoader<T, AlongA, AlongB, Segmented>;
  using A = Loader::A;
  using B = Loader::B;
  const auto slot = [&](unsigned step, int operand) {
    const unsigned offset = ((step % kStages * 2) + operand) * kOperandBytes;
    return reinterpret_cast<T*>(shared + offset);
  };
  Loader loader(call, tile);
  const int steps = (tile.depth + A::kDepth - 1) / A::kDepth;
  Sums<T> sums;
  for (int step = 1 - kStages; step < steps; ++step) {
    __pipeline_wait_prior(kStages - 2);
    __syncthreads();  // The stage of `step` is full, and every warp has left the one that is filled next.
    if (const int ahead = step + kStages - 1; ahead < steps) loader.fill(ahead, {slot(ahead, 0)}, {slot(ahead, 1)});
    __pipeline_commit();
    if (step >= 0) sums.add(A{slot(step, 0)}, B{slot(step, 1)});
  }
  __syncthreads();
  auto* const out = reinterpret_cast<float*>(shared);
  if (Loader::kSumsRows && transposes) {
    sums.for_each([&](int m, int n, float value) { out[(n * kSumsPitch) + m] = value; });
  } else {
    sums.for_each([&](int m, int n, float value) { out[(m * kSumsPitch) + n] = value; });
  }
  __syncthreads();
}

template <int Width>
__device__ __forceinline__ void finish_tile(const GemmCall& call, const Tile& tile, const float* sums, int pitch) {
  constexpr int kLanes = lesser(kSide / Width, kWarpSize);
  const int lane = lane_index() % kLanes;
  const int height = lesser(kSide, tile.extent - tile.row);
#pragma unroll 1
  for (int first = 0; first < height; first += kThreads / kLanes) {
    const int m = first + (static_cast<int>(threadIdx.x) / kLanes);
    const RowEpilogue<Width> epilogue(call, tile, m, sums + (Index{m} * pitch));
    float dot = m < height ? epilogue.finish(lane, kLanes) : 0.0F;
    if (!call.row_dots) continue;
    dot = LaneGroup<kLanes>{}.sum(dot);
    if (lane == 0 && m < height) epilogue.store_dot(dot);
  }
}

__device__ __noinline__ void finish_tile(const Finish& finish, Tile tile, const float* sums) {
  __builtin_assume(__isShared(sums) != 0);
  if (finish.transposes) {
    cuda::std::swap(tile.row, tile.column);
    tile.extent = finish.call.out.rows;
    tile.live = tile.live > 0 ? tile.extent : 0;
  }
  if (finish.is_wide) {
    finish_tile<kWideEpilogue>(finish.call, tile, sums, kSumsPitch);
  } else {
    finish_tile<1>(finish.call, tile, sums, kSumsPitch);
  }
}

template <class T, bool AlongA, bool AlongB, bool Segmented>
__global__ void __launch_bounds__(kThreads, 2)
    portable_gemm(const __grid_constant__ GemmCall call, const __grid_constant__ TileSchedule schedule,
                  const __grid_constant__ Finish finish) {
  extern __shared__ __align__(128) char shared[];  // NOLINT(modernize-avoid-c-arrays)
  TileCursor cursor(schedule);
  for (auto unit = static_cast<int>(blockIdx.x);; unit += static_cast<int>(gridDim.x)) {
    const Tile tile = cursor.find(unit, 0);
    if (tile.group < 0) return;
    multiply_tile<T, AlongA, AlongB, Segmented>(call, tile, finish.transposes, shared);
    finish_tile(finish, tile, reinterpret_cast<const float*>(shared));
  }
}

/// For a call with nothing to sum, which is an output step on its residual. It waits for memory alone, so it runs
/// more blocks on an SM.
__global__ void __launch_bounds__(kThreads, kStepBlocks)
    output_step(const __grid_constant__ GemmCall call, const __grid_constant__ TileSchedule schedule) {
  __shared__ AlignedArray<float, kSide> zeros;
  if (threadIdx.x < kSide) zeros[threadIdx.x] = 0;
  __syncthreads();
  TileCursor cursor(schedule);
  for (auto unit = static_cast<int>(blockIdx.x);; unit += static_cast<int>(gridDim.x)) {
    const Tile tile = cursor.find(unit, 0);
    if (tile.group < 0) return;
    finish_tile<kWideEpilogue>(call, tile, zeros.data(), 0);
  }
}

Finish finish_of(GemmCall call) {
  const bool transposes = call.sums_rows && call.out.column_major();
  if (transposes) {
    call.out = call.out.transposed();
    call.b.columns = call.out.columns;
  }
  return {call, transposes, suits_wide_epilogue(call)};
}

void multiply(const GemmCall& call, const Target& target) {
  const TileSchedule schedule = call.schedule(kSide, kSide);
  const Index resident = resident_blocks(target.device, kSharedBytes);
  const LaunchShape shape{std::min(most_units(schedule), resident), kThreads, kSharedBytes};
  const Finish finish = finish_of(call);
  if (!call.sums_rows && schedule.depth == 0 && finish.is_wide) {
    const Index blocks = std::min(most_units(schedule), Index{target.device.sm_count} * kStepBlocks);
    launch<output_step>(target, {blocks, kThreads}, call, schedule);
    return;
  }
  with_float_type(call.a.dtype, [&]<class T>(T) {
    const bool segmented = call.parts.count > 0 || call.has_tail();
    if (call.sums_rows) {
      launch<portable_gemm<T, false, false, false>>(target, shape, call, schedule, finish);
    } else if (call.b.column_major() && segmented) {
      launch<portable_gemm<T, true, true, true>>(target, shape, call, schedule, finish);
    } else if (call.b.column_major()) {
      launch<portable_gemm<T, true, true, false>>(target, shape, call, schedule, finish);
    } else if (segmented) {
      launch<portable_gemm<T, true, false, true>>(target, shape, call, schedule, finish);
    } else {
      launch<portable_gemm<T, true, false, false>>(target, shape, call, schedule, finish);
    }
  });
}

}  // namespace

const GemmKernels kGemmCuda{multiply};

}  // namespace warpsmith
