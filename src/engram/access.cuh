#pragma once

// How the Engram kernels reach memory. A thread takes a piece of a row: eight columns from a multiple of eight on,
// whatever the layout, so sums are made in one order. A kernel is compiled for each of these, which have one
// interface:
//
//   Aligned<T, StateType>   The dtypes are known, and every piece is whole and aligned.
//   AnyLayout               Dtypes and strides are read at run time.
//
// An access serves k, v and their gradients. Its member `State` serves x, y and theirs, which autocast leaves
// wider. `load` only starts a load, and `floats` waits for it. Lanes past the end of a row are zeros.

#include <algorithm>
#include <initializer_list>

#include "device/cache_hints.cuh"
#include "device/packet.cuh"
#include "engram/streams.hpp"

namespace warpsmith::engram {

inline constexpr int kPieceLanes = 8;
using Values = Floats<kPieceLanes>;

struct Piece {
  Index column;
  Index width;

  [[nodiscard]] __device__ __forceinline__ bool exists() const { return column < width; }
  [[nodiscard]] __device__ __forceinline__ Slice<kPieceLanes> slice() const {
    return Slice<kPieceLanes>::at(column, width);
  }
};

template <class T, class StateType = T>
struct Aligned {
  using Raw = Packet<T, kPieceLanes>;
  using State = Aligned<StateType>;
  static constexpr bool kTuned = true;

  static __device__ __forceinline__ T* address(const StreamRows& rows, Index token, Index stream,
                                               const Piece& piece) {
    return static_cast<T*>(rows.data) + rows.offset(token, stream) + piece.column;
  }

  /// Past L1, which is left to the weights.
  static __device__ __forceinline__ Raw load(const StreamRows& rows, Index token, Index stream,
                                             const Piece& piece) {
    Raw raw{};
    if constexpr (Raw::kChunks > 1) {
      if (piece.exists()) raw = Raw::load(address(rows, token, stream, piece));  // Its two halves share sectors.
    } else if (piece.exists()) {
      uint4& words = raw.chunks[0];
      asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                   : "l"(address(rows, token, stream, piece)));
    }
    return raw;
  }

  static __device__ __forceinline__ Values floats(const Raw& raw) { return raw.floats(); }

  /// For a second use. The compiler would otherwise keep the floats of the first, in twice the registers.
  static __device__ __forceinline__ Raw again(Raw raw) {
    for (uint4& words : raw.chunks) asm volatile("" : "+r"(words.x), "+r"(words.y), "+r"(words.z), "+r"(words.w));
    return raw;
  }

  /// Of a float32 operand.
  static __device__ __forceinline__ Values weights(const StreamRows& rows, Index token, Index stream,
                                                   const Piece& piece) {
    if (!piece.exists()) return {};
    return Packet<float, kPieceLanes>::load(Aligned<float>::address(rows, token, stream, piece)).floats();
  }

  static __device__ __forceinline__ void prefetch(const StreamRows& rows, Index token, Index stream,
                                                  const Piece& piece) {
    if (piece.exists()) prefetch_to_l2(address(rows, token, stream, piece));
  }

  static __device__ __forceinline__ void store(const StreamRows& rows, Index token, Index stream,
                                               const Piece& piece, const Values& values) {
    if (!piece.exists()) return;
    T* first = address(rows, token, stream, piece);
    if constexpr (Raw::kChunks > 1) {
      *reinterpret_cast<Raw*>(first) = Raw::rounded(values);
    } else {
      store_streaming(reinterpret_cast<uint4*>(first), Raw::rounded(values).chunks[0]);
    }
  }
};

class AnyLayout {
  using Bits = Packet<float, kPieceLanes>;

  /// The piece's address if it is whole and aligned, or null.
  static __device__ __forceinline__ uint4* packets(const Vector& row, const Piece& piece) {
    char* first = static_cast<char*>(row.data) + (piece.column * (row.dtype == DType::kFloat32 ? 4 : 2));
    const bool whole = row.stride == 1 && piece.column + kPieceLanes <= piece.width && is_packet_aligned(first);
    return whole ? reinterpret_cast<uint4*>(first) : nullptr;
  }

  // These two are not inlined, since they would be most of each kernel's code.
  static __device__ __noinline__ Bits gather(Vector row, Piece piece) {
    if (row.dtype == DType::kFloat32) return Bits::gather(static_cast<float*>(row.data), row.stride, piece.slice());
    using Narrow = Packet<Float16, kPieceLanes>;
    return {{Narrow::gather(static_cast<Float16*>(row.data), row.stride, piece.slice()).chunks[0]}};
  }

  static __device__ __noinline__ void scatter(Vector row, Piece piece, Values values) {
    with_float_type(row.dtype,
                    [&]<class T>(T) { warpsmith::store(static_cast<T*>(row.data), piece.slice(), values); });
  }

 public:
  struct Raw {
    Bits bits;  ///< A 16-bit dtype takes the first chunk.
    DType dtype;
  };
  using State = AnyLayout;
  static constexpr bool kTuned = false;

  static __device__ __forceinline__ Raw load(const Vector& row, const Piece& piece) {
    Raw raw{.dtype = row.dtype};
    if (const uint4* chunks = packets(row, piece)) {
      raw.bits.chunks[0] = chunks[0];
      if (row.dtype == DType::kFloat32) raw.bits.chunks[1] = chunks[1];
    } else if (piece.exists()) {
      raw.bits = gather(row, piece);
    }
    return raw;
  }

  static __device__ __forceinline__ Raw load(const StreamRows& rows, Index token, Index stream,
                                             const Piece& piece) {
    return load(rows.row(token, stream), piece);
  }

  static __device__ __forceinline__ Values floats(const Raw& raw) {
    if (raw.dtype == DType::kFloat32) return raw.bits.floats();
    if (raw.dtype == DType::kBFloat16) return Packet<BFloat16, kPieceLanes>{{raw.bits.chunks[0]}}.floats();
    return Packet<Float16, kPieceLanes>{{raw.bits.chunks[0]}}.floats();
  }

  static __device__ __forceinline__ Raw again(const Raw& raw) { return raw; }

  static __device__ __forceinline__ Values weights(const StreamRows& rows, Index token, Index stream,
                                                   const Piece& piece) {
    return load({static_cast<float*>(rows.data) + rows.offset(token, stream), rows.column_stride}, piece)
        .bits.floats();
  }

  static __device__ __forceinline__ void prefetch(const StreamRows& rows, Index token, Index stream,
                                                  const Piece& piece) {
    const Vector row = rows.row(token, stream);
    if (!piece.exists()) return;
    prefetch_to_l2(rows.dtype == DType::kFloat32 ? static_cast<void*>(&row.at<float>(piece.column))
                                                 : &row.at<std::uint16_t>(piece.column));
  }

  static __device__ __forceinline__ void store(const Vector& row, const Piece& piece, const Values& values) {
    if (uint4* chunks = packets(row, piece)) {
      with_float_type(row.dtype, [&]<class T>(T) {
        *reinterpret_cast<Packet<T, kPieceLanes>*>(chunks) = Packet<T, kPieceLanes>::rounded(values);
      });
    } else if (piece.exists()) {
      scatter(row, piece, values);
    }
  }

  static __device__ __forceinline__ void store(const StreamRows& rows, Index token, Index stream,
                                               const Piece& piece, const Values& values) {
    store(rows.row(token, stream), piece, values);
  }
};

/// Whether those of `operands` that are present have `dtype`, and rows that start on packets.
inline bool in_packets(std::initializer_list<StreamRows> operands, DType dtype) {
  return std::ranges::all_of(operands, [&](const StreamRows& rows) {
    return !rows || (rows.dtype == dtype && rows.starts_on(kPacketBytes));
  });
}

/// Calls `body(Access{})` with the quickest access that serves these operands.
template <class Body>
void with_access(Index width, const StreamRows& weights, std::initializer_list<StreamRows> values,
                 std::initializer_list<StreamRows> states, const Body& body) {
  const auto are = [&](DType value, DType state) {
    return width % kPieceLanes == 0 && in_packets({weights}, DType::kFloat32) && in_packets(values, value) &&
           in_packets(states, state);
  };
  if (are(DType::kBFloat16, DType::kBFloat16)) {
    body(Aligned<BFloat16>{});
  } else if (are(DType::kBFloat16, DType::kFloat32)) {
    body(Aligned<BFloat16, float>{});
  } else if (are(DType::kFloat16, DType::kFloat16)) {
    body(Aligned<Float16>{});
  } else {
    body(AnyLayout{});
  }
}

/// Calls `body(lane)` for each lane of a piece.
template <class Body>
__device__ __forceinline__ void each_lane(const Body& body) {
#pragma unroll
  for (int lane = 0; lane < kPieceLanes; ++lane) body(lane);
}

}  // namespace warpsmith::engram
