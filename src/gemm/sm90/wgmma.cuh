#pragma once

#include <cuda/std/array>
#include <cute/arch/mma_sm90_desc.hpp>
#include <cute/arch/mma_sm90_gmma.hpp>
#include <utility>

#include "formats/floats.hpp"
#include "gemm/sm90/arguments.cuh"

namespace warpsmith::sm90 {

/// Of an operand in shared memory, for one of the four instructions of a stage.
template <bool Along>
__device__ __forceinline__ std::uint64_t descriptor(unsigned address, int step) {
  cute::GmmaDescriptor result;
  result.bitfield.leading_byte_offset_ = Along ? 1 : kPanelBytes / 16;
  result.bitfield.stride_byte_offset_ = 8 * 128 / 16;
  result.bitfield.layout_type_ = static_cast<std::uint8_t>(cute::SM90::GMMA::LayoutType::B128);
  // In a cluster, the address's high bits hold the block's rank.
  result.reg32_[0] += (address % (1U << 18U) / 16) + (step * (Along ? 32 : 16 * 128) / 16);
  return result;
}

/// Keeps the compiler from moving what makes or uses the values across this point.
template <std::size_t Count>
__device__ __forceinline__ void fence(cuda::std::array<float, Count>& values) {
#pragma unroll
  for (std::size_t i = 0; i < Count; ++i) cute::warpgroup_fence_operand(values[i]);
}

/// The multiplication of one stage of 16-bit operands, by a warpgroup that holds 64 by Columns sums.
/// An operand's lines run along the depth or across it.
template <class T, int Columns, bool AlongA, bool AlongB>
struct Wgmma {
  using Element = T;
  using Sums = cuda::std::array<float, Columns / 2>;
  static constexpr int kColumns = Columns;
  static constexpr int kDepth = 128 / sizeof(T);
  static constexpr bool kSumsRows = !AlongA;
  static constexpr bool kAlongA = AlongA;
  static constexpr bool kAlongB = AlongB;

  /// How far before its group's first row a tile's first stage starts.
  __device__ __forceinline__ static int lead(const Tile& /*tile*/) { return 0; }

  /// Starts adding the stage's product to `sums`, or replacing them if it is the first. `a` and `b` are shared
  /// addresses, which stay in use until the stage has been awaited.
  __device__ __forceinline__ static void start(Sums& sums, unsigned a, unsigned b, bool first) {
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < kDepth / 16; ++step) {
      issue(descriptor<AlongA>(a, step), descriptor<AlongB>(b, step), sums, first && step == 0,
            std::make_index_sequence<Columns / 2>());
    }
    cute::warpgroup_commit_batch();
  }

  /// Until only the stage that was started last is under way.
  __device__ __forceinline__ static void await_previous() { cute::warpgroup_wait<1>(); }

  __device__ __forceinline__ static void await_all(Sums& sums) {
    cute::warpgroup_wait<0>();
    fence(sums);
  }

 private:
  template <std::size_t... I>
  __device__ __forceinline__ static void issue(std::uint64_t a, std::uint64_t b, Sums& sums, bool replace,
                                               std::index_sequence<I...>) {
    namespace gmma = cute::SM90::GMMA;
    constexpr gmma::Major kA = AlongA ? gmma::Major::K : gmma::Major::MN;
    constexpr gmma::Major kB = AlongB ? gmma::Major::K : gmma::Major::MN;
    constexpr bool kBrain = std::is_same_v<T, BFloat16>;
    using Wide = std::conditional_t<kBrain, gmma::MMA_64x256x16_F32BF16BF16_SS<kA, kB>,
                                    gmma::MMA_64x256x16_F32F16F16_SS<kA, kB>>;
    using Narrow = std::conditional_t<kBrain, gmma::MMA_64x128x16_F32BF16BF16_SS<kA, kB>,
                                      gmma::MMA_64x128x16_F32F16F16_SS<kA, kB>>;
    std::conditional_t<Columns == 256, Wide, Narrow>::fma(a, b, sums[I]...,
                                                          replace ? gmma::ScaleOut::Zero : gmma::ScaleOut::One);
  }
};

}  // namespace warpsmith::sm90
