#pragma once

// One stage of E4M3 operands. The tensor cores keep only about 14 bits of a sum, so each stage is summed afresh,
// and then scaled and added to FP32 sums by ordinary instructions.

#include "gemm/sm90/fp8_arguments.cuh"
#include "gemm/sm90/sums.cuh"
#include "gemm/sm90/wgmma.cuh"

namespace warpsmith::sm90 {

inline constexpr int kFp8Columns = 256;
inline constexpr int kHalfColumns = kFp8Columns / 2;
using HalfSums = WarpSums<kHalfColumns / 2>;

template <bool SumsRows, bool ScalesColumns>
struct Fp8Math {
  using Element = std::uint8_t;
  using Sums = cuda::std::array<HalfSums, 2>;
  static constexpr int kColumns = kFp8Columns;
  static constexpr int kDepth = kFp8Depth;
  static constexpr bool kSumsRows = SumsRows;
  static constexpr bool kAlongA = true;
  static constexpr bool kAlongB = true;
  static constexpr bool kScalesColumns = ScalesColumns;

  struct alignas(16) Scales {
    cuda::std::array<float, kHopperTileRows> a;
    cuda::std::array<float, ScalesColumns ? kColumns : kColumns / kPanel> b;
  };

  /// Stages are whole blocks, so over a group's rows the first may start before the group does.
  __device__ __forceinline__ static int lead(const Tile& tile) {
    return SumsRows && tile.depth > 0 ? static_cast<int>(static_cast<unsigned>(tile.start) % kDepth) : 0;
  }

  template <class Stage>
  __device__ __forceinline__ Fp8Math(const Stage* stages, int warp)
      : first_{descriptor<true>(cute::cast_smem_ptr_to_uint(&stages->a[warp / 4]), 0),
               descriptor<true>(cute::cast_smem_ptr_to_uint(&stages->b), 0)},
        own_row_((warp * kWarpRows) + (lane_index() / 4)) {}

  /// The descriptors of a stage.
  struct Operands {
    std::uint64_t a;
    std::uint64_t b;
  };

  [[nodiscard]] __device__ __forceinline__ Operands operands(int slot) const {
    constexpr int kStageBytes = (kHopperTileRows + kColumns) * kDepth;
    return {moved(first_.a, slot * kStageBytes), moved(first_.b, slot * kStageBytes)};
  }

  /// Adds a stage's product to the warp's sums, or `Replaces` them. Calls `early()` and `late()` while the tensor
  /// cores work on the first half and the second, and `release()` once the stage has been read.
  template <bool Replaces, class Early, class Late, class Release>
  __device__ __forceinline__ void add(Sums& sums, const Operands& operands, const Scales& scales,
                                      const Early& early, const Late& late, const Release& release) const {
    HalfSums partial;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      start(partial, operands.a, moved(operands.b, half * kHalfColumns * kDepth));
      half == 0 ? early() : late();
      const float2 rows{scales.a[own_row_], scales.a[own_row_ + 8]};
      const float2 first = factors(rows, scales, 2 * half);
      const float2 second = factors(rows, scales, (2 * half) + 1);
      await(partial);
      if (half == 1 && !ScalesColumns) release();
      promote<Replaces, 0>(sums[half], partial, first, scales, half);
      promote<Replaces, 1>(sums[half], partial, second, scales, half);
    }
    if (ScalesColumns) release();
  }

 private:
  /// Only the low word changes, which takes one instruction.
  __device__ __forceinline__ static std::uint64_t moved(std::uint64_t operand, unsigned bytes) {
    cute::GmmaDescriptor result;
    result.desc_ = operand;
    result.reg32_[0] += bytes / 16;
    return result;
  }

  __device__ __forceinline__ static void start(HalfSums& partial, std::uint64_t a, std::uint64_t b) {
#pragma unroll
    for (float& sum : partial) cute::warpgroup_fence_operand(sum);
    cute::warpgroup_arrive();
#pragma unroll
    for (int k = 0; k < kDepth; k += 32) {
      issue(partial, moved(a, k), moved(b, k), k == 0, std::make_index_sequence<kHalfColumns / 2>());
    }
    cute::warpgroup_commit_batch();
  }

  template <std::size_t... I>
  __device__ __forceinline__ static void issue(HalfSums& partial, std::uint64_t a, std::uint64_t b, bool replace,
                                               std::index_sequence<I...>) {
    namespace gmma = cute::SM90::GMMA;
    gmma::MMA_64x128x32_F32E4M3E4M3_SS_TN<>::fma(a, b, partial[I]...,
                                                 replace ? gmma::ScaleOut::Zero : gmma::ScaleOut::One);
  }

  __device__ __forceinline__ static void await(HalfSums& partial) {
    cute::warpgroup_wait<0>();
#pragma unroll
    for (float& sum : partial) cute::warpgroup_fence_operand(sum);
  }

  /// For the lane's two rows.
  __device__ __forceinline__ static float2 factors(float2 rows, const Scales& scales, int panel) {
    if constexpr (ScalesColumns) return rows;
    float2 products{rows.x * scales.b[panel], rows.y * scales.b[panel]};
    cute::warpgroup_fence_operand(products.x);  // Or they would be put off until after the wait.
    cute::warpgroup_fence_operand(products.y);
    return products;
  }

  template <bool Replaces, int Panel>
  __device__ __forceinline__ static void promote(HalfSums& sums, const HalfSums& partial, float2 rows,
                                                 const Scales& scales, int half) {
#pragma unroll
    for (int pair = 4 * Panel; pair < 4 * (Panel + 1); ++pair) {  // Of runs of eight columns.
      float4 columns{};
      if constexpr (ScalesColumns) {
        columns = reinterpret_cast<const float4*>(&scales.b)[(32 * half) + (4 * pair) + (lane_index() % 4)];
      }
      const cuda::std::array<float, 4> column{columns.x, columns.y, columns.z, columns.w};
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int at = (8 * pair) + i;
        const float row = i % 4 < 2 ? rows.x : rows.y;
        const float before = Replaces ? -0.0F : sums[at];
        sums[at] = ScalesColumns ? fmaf(partial[at] * row, column[(i / 4 * 2) + (i % 2)], before)
                                 : fmaf(partial[at], row, before);
      }
    }
  }

  Operands first_;
  int own_row_;
};

}  // namespace warpsmith::sm90
