#pragma once

// A piece is part of a warp's results on its way out: 16 rows of 256 bytes, in 32 registers of each lane.

#include <cute/arch/copy_sm90.hpp>

#include "device/packet.cuh"
#include "device/sm90/pipeline.cuh"
#include "gemm/sm90/arguments.cuh"

namespace warpsmith::sm90 {

using Piece = cuda::std::array<std::uint32_t, 32>;

inline constexpr int kPieceBytes = kWarpRows * kPieceRowBytes;

template <class T>
inline constexpr int kPieceColumns = kPieceRowBytes / sizeof(T);

template <class T>
__device__ __forceinline__ float2 unpack(std::uint32_t pair) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return {__uint_as_float(pair << 16U), __uint_as_float(pair & 0xFFFF0000U)};
  } else {
    return __half22float2(*reinterpret_cast<const __half2*>(&pair));
  }
}

template <class T>
__device__ __forceinline__ float2 unpack(float2 pair) {
  return pair;
}

/// Piece `index` of the sums, rounded to T.
///
/// Of each run of eight columns, a lane holds four sums: columns 2 · (lane % 4) and the next, in row lane / 4 and
/// then in the row eight below.
template <class T, class Sums>
__device__ __forceinline__ Piece make_piece(const Sums& sums, int index) {
  Piece piece;
#pragma unroll
  for (int i = 0; i < 32; ++i) {
    const int at = (32 * index) + i;
    if constexpr (sizeof(T) == 4) {
      // A plain copy would share its register with the sum, and ptxas would then serialise the WGMMAs.
      piece[i] = __float_as_uint(__fadd_rn(sums[at], 0.0F));
    } else {
      piece[i] = pack<T>(sums[2 * at], sums[(2 * at) + 1]);
    }
  }
  return piece;
}

/// Where a row's 16-byte chunks lie in two boxes of TMA's 128-byte swizzle.
struct Swizzled {
  static constexpr int kBoxBytes = kPieceBytes / 2;

  __device__ __forceinline__ static int offset(int row, int chunk) {
    return (chunk / 8 * kBoxBytes) + (row * 128) + (((chunk % 8) ^ (row % 8)) * 16);
  }
};

/// Whole rows, with a gap that keeps them out of each other's banks.
struct Padded {
  static constexpr int kPitch = kPieceRowBytes + 16;

  __device__ __forceinline__ static int offset(int row, int chunk) { return (row * kPitch) + (chunk * 16); }
};

template <class T, class Layout>
__device__ __forceinline__ void write_piece(const Piece& piece, char* buffer) {
  const int lane = lane_index();
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const std::uint32_t* const four = &piece[Index{4} * i];
    if constexpr (sizeof(T) == 4) {
      char* const upper = buffer + Layout::offset(lane / 4, (2 * i) + (lane / 2 % 2)) + (lane % 2 * 8);
      *reinterpret_cast<uint2*>(upper) = {four[0], four[1]};
      *reinterpret_cast<uint2*>(upper + Layout::offset(8, 0)) = {four[2], four[3]};
    } else {
      char* const line = buffer + Layout::offset(lane % 16, (2 * i) + (lane / 16));
      cute::SM90_U32x4_STSM_N::copy(four[0], four[1], four[2], four[3], *reinterpret_cast<cute::uint128_t*>(line));
    }
  }
}

/// A line of 16 elements for each column: in TMA's 32-byte swizzle for 16-bit elements, and plain for floats.
template <class T>
__device__ __forceinline__ void write_piece_transposed(const Piece& piece, char* buffer) {
  const int lane = lane_index();
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const std::uint32_t* const four = &piece[Index{4} * i];
    if constexpr (sizeof(T) == 4) {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int column = (8 * i) + (2 * (lane % 4)) + (j % 2);
        reinterpret_cast<std::uint32_t*>(buffer)[(column * kWarpRows) + (lane / 4) + (j / 2 * 8)] = four[j];
      }
    } else {
      const int column = (16 * i) + (lane / 16 * 8) + (lane % 8);
      const int offset = (column * 32) + (((lane / 8) ^ (lane / 4)) % 2 * 16);
      cute::SM90_U16x8_STSM_T::copy(four[0], four[1], four[2], four[3],
                                    *reinterpret_cast<cute::uint128_t*>(buffer + offset));
    }
  }
}

}  // namespace warpsmith::sm90
