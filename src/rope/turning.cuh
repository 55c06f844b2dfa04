#pragma once

// What the kernels that rotate heads share.

#include "device/packet.cuh"
#include "device/warp.cuh"
#include "rope/rope.hpp"

namespace warpsmith {

/// Whether every head is made of aligned packets of `lanes` elements.
inline bool in_packets(const HeadTensor& tensor, int lanes) {
  return tensor.column_stride == 1 && reinterpret_cast<std::uintptr_t>(tensor.data) % kPacketBytes == 0 &&
         (tensor.batch_stride | tensor.head_stride | tensor.token_stride) % lanes == 0;
}

/// Takes the last digit, in base `radix`, off `value`.
__device__ __forceinline__ Index take_digit(Index& value, Index radix) {
  const Index rest = value / radix;
  const Index digit = value - (rest * radix);
  value = rest;
  return digit;
}

template <class Columns>
__device__ __forceinline__ Columns from_partner_lane(const Columns& own, int distance) {
  return Columns::from_words([&](int index) { return __shfl_xor_sync(kWholeWarp, own.word(index), distance); });
}

/// The offset of a column. More than one lane means contiguous.
template <int Lanes>
__device__ __forceinline__ Index column_offset(const HeadTensor& tensor, Index column) {
  return Lanes == 1 ? column * tensor.column_stride : column;
}

template <int Lanes>
struct Angles {
  Floats<Lanes> cos;
  Floats<Lanes> sin;

  // The tables may have any dtype and any alignment.
  static __device__ __forceinline__ Angles load(const RopeCall& call, Index batch, Index token, Index column,
                                                bool wanted) {
    const auto load_table = [&](const HeadTensor& table) {
      const Index offset = table.offset(batch, 0, token) + column_offset<Lanes>(table, column);
      return ColumnValues<Lanes>::load({wanted ? table.data : nullptr, 1, table.dtype}, {offset, 0});
    };
    const ColumnValues<Lanes> cos_values = load_table(call.cos);
    const ColumnValues<Lanes> sin_values = load_table(call.sin);
    return {cos_values.floats(call.cos.dtype), sin_values.floats(call.sin.dtype)};
  }

  template <class Columns>
  [[nodiscard]] __device__ __forceinline__ Columns turned(const Columns& half, const Columns& partner,
                                                          float sign) const {
    Floats<Lanes> values = half.floats();
    const Floats<Lanes> partners = partner.floats();
#pragma unroll
    for (int lane = 0; lane < Lanes; ++lane)
      values[lane] = turn(values[lane], partners[lane], cos[lane], sign * sin[lane]);
    return Columns::rounded(values);
  }
};

}  // namespace warpsmith
