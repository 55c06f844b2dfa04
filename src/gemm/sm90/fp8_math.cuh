#pragma once

// Stages of E4M3 operands, half of the columns at a time. The tensor cores keep only about 14 bits of a sum, so
// each stage is summed afresh, and then promoted: scaled and added to FP32 sums by ordinary instructions. That
// takes one instruction for each accumulator if 64 columns share a scale, and two if each has its own. A
// low-rank tail's stages have the same layout, but hold bfloat16.

#include "gemm/sm90/fp8_arguments.cuh"
#include "gemm/sm90/sums.cuh"
#include "gemm/sm90/wgmma.cuh"

namespace warpsmith::sm90 {

inline constexpr int kFp8Columns = 256;
inline constexpr int kHalfColumns = kFp8Columns / 2;
using HalfSums = WarpSums<kHalfColumns / 2>;

/// A tail has kernels of its own, so that the others have no second K loop.
template <bool SumsRows, bool ScalesColumns, bool HasTail = false>
class Fp8Math {
 public:
  using Element = std::uint8_t;
  static constexpr int kColumns = kFp8Columns;
  static constexpr int kDepth = kFp8Depth;
  static constexpr bool kSumsRows = SumsRows;
  static constexpr bool kAlongA = true;
  static constexpr bool kAlongB = true;
  static constexpr bool kScalesColumns = ScalesColumns;
  static constexpr bool kHasTail = HasTail;
  static_assert(!HasTail || !ScalesColumns, "ones() has no factor for each column");

  struct alignas(16) Scales {
    cuda::std::array<float, kHopperTileRows> a;
    /// One for each panel, or for each column. In each 16 columns, the four of one lane's sums come together.
    cuda::std::array<float, ScalesColumns ? kColumns : kColumns / kPanel> b;
  };

  /// Stages are whole blocks, so over a group's rows the first may start before the group does.
  __device__ __forceinline__ static int lead(const Tile& tile) {
    return SumsRows && tile.depth > 0 ? static_cast<int>(static_cast<unsigned>(tile.start) % kDepth) : 0;
  }

  template <class Stage>
  __device__ __forceinline__ Fp8Math(const Stage* stages, int warp)
      : a_(descriptor<true>(cute::cast_smem_ptr_to_uint(&stages->a[warp / 4]), 0)),
        b_(descriptor<true>(cute::cast_smem_ptr_to_uint(&stages->b), 0)),
        own_row_((warp * kWarpRows) + (lane_index() / 4)) {}

  /// What a lane keeps of a stage's scales.
  struct Factors {
    float2 rows;
    float4 panels;
    const float4* columns;
  };

  [[nodiscard]] __device__ __forceinline__ Factors factors(const Scales& scales) const {
    const auto* const fours = reinterpret_cast<const float4*>(&scales.b);
    return {{scales.a[own_row_], scales.a[own_row_ + 8]},
            ScalesColumns ? float4{} : *fours,
            fours + (lane_index() % 4)};
  }

  [[nodiscard]] __device__ __forceinline__ static Factors ones() { return {{1, 1}, {1, 1, 1, 1}, nullptr}; }

  template <int Half, bool IsTail = false>
  __device__ __forceinline__ void start(HalfSums& partial, int slot) const {
    const unsigned stage = slot * (kHopperTileRows + kColumns) * kDepth;
    fence(partial);
    cute::warpgroup_arrive();
#pragma unroll
    for (int k = 0; k < kDepth; k += 32) {
      issue<IsTail>(partial, moved(a_, stage + k), moved(b_, stage + (Half * kHalfColumns * kDepth) + k), k == 0,
                    std::make_index_sequence<kHalfColumns / 2>());
    }
    cute::warpgroup_commit_batch();
  }

  /// Waits for the half that was started, and adds it to `sums` or `Replaces` them.
  template <int Half, bool Replaces = false>
  __device__ __forceinline__ static void promote(HalfSums& sums, HalfSums& partial, const Factors& factors) {
    const auto [upper, lower] = factors.rows;
    const float2 panels =
        Half == 0 ? float2{factors.panels.x, factors.panels.y} : float2{factors.panels.z, factors.panels.w};
    WarpSums<4> of_panels{upper * panels.x, lower * panels.x, upper * panels.y, lower * panels.y};
    if constexpr (!ScalesColumns) fence(of_panels);
    // Of each 16 columns. Loads are kAhead in front of their use.
    constexpr int kAhead = 2;
    cuda::std::array<float4, 8> of_columns{};
    const auto load = [&](int i) {
      if (ScalesColumns && i < 8) of_columns[i] = factors.columns[(32 * Half) + (4 * i)];
    };
#pragma unroll
    for (int i = 0; i < kAhead; ++i) load(i);
    cute::warpgroup_wait<0>();
    fence(partial);
#pragma unroll
    for (int at = 0; at < kHalfColumns / 2; ++at) {
      if (at % 8 == 0) load((at / 8) + kAhead);
      const float before = Replaces ? -0.0F : sums[at];
      if constexpr (ScalesColumns) {
        const float4 four = of_columns[at / 8];
        const float2 two = at % 8 < 4 ? float2{four.x, four.y} : float2{four.z, four.w};
        sums[at] = fmaf(partial[at] * (at % 4 < 2 ? upper : lower), at % 2 == 0 ? two.x : two.y, before);
      } else {
        sums[at] = fmaf(partial[at], of_panels[(at / 32 * 2) + (at % 4 / 2)], before);
      }
    }
  }

 private:
  /// Only the low word changes, which takes one instruction.
  __device__ __forceinline__ static std::uint64_t moved(std::uint64_t operand, unsigned bytes) {
    cute::GmmaDescriptor result;
    result.desc_ = operand;
    result.reg32_[0] += bytes / 16;
    return result;
  }

  template <bool IsTail, std::size_t... I>
  __device__ __forceinline__ static void issue(HalfSums& partial, std::uint64_t a, std::uint64_t b, bool replace,
                                               std::index_sequence<I...>) {
    namespace gmma = cute::SM90::GMMA;
    using Mma = std::conditional_t<IsTail, gmma::MMA_64x128x16_F32BF16BF16_SS<gmma::Major::K, gmma::Major::K>,
                                   gmma::MMA_64x128x32_F32E4M3E4M3_SS_TN<>>;
    Mma::fma(a, b, partial[I]..., replace ? gmma::ScaleOut::Zero : gmma::ScaleOut::One);
  }

  std::uint64_t a_;
  std::uint64_t b_;
  int own_row_;
};

}  // namespace warpsmith::sm90
