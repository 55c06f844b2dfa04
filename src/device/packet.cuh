#pragma once

// Sixteen-byte access to rows of any alignment and stride. frame.hpp explains how rows are cut.

#include <cuda/std/array>
#include <cuda/std/tuple>
#include <cuda/std/utility>

#include "device/frame.hpp"
#include "formats/array.hpp"
#include "formats/elements.hpp"

namespace warpsmith {

/// Two values rounded to a 16-bit T, as they lie in a word.
template <class T>
__device__ __forceinline__ std::uint32_t pack(float low, float high) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return *reinterpret_cast<const std::uint32_t*>(&pair);
  } else {
    const __half2 pair = __floats2half2_rn(low, high);
    return *reinterpret_cast<const std::uint32_t*>(&pair);
  }
}

template <std::size_t Lanes>
__device__ __forceinline__ void add_to(array<float, Lanes>& totals, const array<float, Lanes>& values) {
#pragma unroll
  for (std::size_t lane = 0; lane < Lanes; ++lane) totals[lane] += values[lane];
}

template <std::size_t Lanes>
__device__ __forceinline__ float add_products(float sum, const array<float, Lanes>& a,
                                              const array<float, Lanes>& b) {
#pragma unroll
  for (std::size_t lane = 0; lane < Lanes; ++lane) sum = fmaf(a[lane], b[lane], sum);
  return sum;
}

/// The columns of one packet.
template <int Lanes>
struct Slice {
  static constexpr unsigned kAllLanes = (1U << Lanes) - 1;

  Index column;      ///< Of lane 0; negative at the start of a row with a phase.
  unsigned missing;  ///< A bit for each lane that falls off an end of the row.

  static __device__ __forceinline__ Slice at(Index column, Index width) {
    const auto below = [&](Index limit) { return (1U << max(min(limit - column, Index{Lanes}), Index{0})) - 1; };
    return {column, (below(0) | ~below(width)) & kAllLanes};
  }

  [[nodiscard]] __device__ __forceinline__ bool full() const { return missing == 0; }
  [[nodiscard]] __device__ __forceinline__ bool empty() const { return missing == kAllLanes; }
  [[nodiscard]] __device__ __forceinline__ bool has(int lane) const { return (missing & (1U << lane)) == 0; }

  /// Puts `filler` in the lanes that fall off the row.
  template <class... Values>
  __device__ __forceinline__ void mask(float filler, Values&... values) const {
    if (full()) return;
#pragma unroll
    for (int lane = 0; lane < Lanes; ++lane) ((values[lane] = has(lane) ? values[lane] : filler), ...);
  }
};

/// `Lanes` elements as they lie in memory, in one or two 16-byte chunks.
template <class T, int Lanes>
struct Packet {
  static constexpr int kChunks = Lanes / kLanesOf<T>;
  static_assert(kChunks * kLanesOf<T> == Lanes);

  cuda::std::array<uint4, kChunks> chunks;

  [[nodiscard]] __device__ __forceinline__ unsigned word(int index) const {
    const uint4& chunk = chunks[index / 4];
    return cuda::std::array<unsigned, 4>{chunk.x, chunk.y, chunk.z, chunk.w}[index % 4];
  }

  [[nodiscard]] __device__ __forceinline__ T element(int lane) const {
    if constexpr (std::is_same_v<T, float>) {
      return __uint_as_float(word(lane));
    } else {
      return {static_cast<std::uint16_t>(word(lane / 2) >> (16 * (lane % 2)))};
    }
  }

  [[nodiscard]] __device__ __forceinline__ Floats<Lanes> floats() const {
    Floats<Lanes> values;
#pragma unroll
    for (int lane = 0; lane < Lanes; ++lane) {
      if constexpr (std::is_same_v<T, BFloat16>) {
        values[lane] = __uint_as_float(lane % 2 == 0 ? word(lane / 2) << 16U : word(lane / 2) & 0xFFFF0000U);
      } else {
        values[lane] = to_float(element(lane));
      }
    }
    return values;
  }

  /// From `word_at(index)`, the packet's 32-bit words in order.
  template <class Words>
  static __device__ __forceinline__ Packet from_words(const Words& word_at) {
    Packet packet;
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const int first = 4 * chunk;
      packet.chunks[chunk] = {word_at(first), word_at(first + 1), word_at(first + 2), word_at(first + 3)};
    }
    return packet;
  }

  static __device__ __forceinline__ Packet rounded(const Floats<Lanes>& values) {
    return from_words([&](int index) -> unsigned {
      if constexpr (std::is_same_v<T, float>) {
        return __float_as_uint(values[index]);
      } else {
        return pack<T>(values[2 * index], values[(2 * index) + 1]);
      }
    });
  }

  static __device__ __forceinline__ Packet load(const T* aligned) {
    Packet packet;
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk)
      packet.chunks[chunk] = reinterpret_cast<const uint4*>(aligned)[chunk];
    return packet;
  }

  /// Element by element, with zeros off the row. `row` points at column 0.
  static __device__ __forceinline__ Packet gather(const T* row, Index stride, const Slice<Lanes>& slice) {
    const T* first = row + (slice.column * stride);
    const auto bits = [&](int lane) -> unsigned {
      if (!slice.has(lane)) return 0;
      if constexpr (std::is_same_v<T, float>) {
        return __float_as_uint(first[lane * stride]);
      } else {
        return first[lane * stride].bits;
      }
    };
    return from_words([&](int index) {
      return std::is_same_v<T, float> ? bits(index) : bits(2 * index) | (bits((2 * index) + 1) << 16U);
    });
  }
};

__device__ __forceinline__ bool is_packet_aligned(const void* address) {
  return reinterpret_cast<std::uintptr_t>(address) % kPacketBytes == 0;
}

/// One row of an input.
template <class T, int Lanes>
struct RowReader {
  const T* row;
  Index stride;
  bool aligned;
  bool padded;  ///< The end packets are read whole too. Their lanes off the row are for the caller to mask.

  static __device__ __forceinline__ RowReader of(const FramedRows& input, Index row) {
    return {static_cast<const T*>(input.rows.data) + input.rows.offset(row), input.rows.column_stride,
            input.aligned, input.padded.has(row)};
  }

  [[nodiscard]] __device__ __forceinline__ bool reads_whole(bool full) const { return padded || (aligned && full); }

  [[nodiscard]] __device__ __forceinline__ Packet<T, Lanes> load(const Slice<Lanes>& slice) const {
    return reads_whole(slice.full()) ? Packet<T, Lanes>::load(row + slice.column)
                                     : Packet<T, Lanes>::gather(row, stride, slice);
  }
};

/// Column 0 of a row of an output.
template <class T>
__device__ __forceinline__ T* row_start(const Rows& output, Index row) {
  return static_cast<T*>(output.data) + (row * output.row_stride);
}

/// Writes the first or the last 0 to 7 lanes of an aligned packet of 16-bit elements, with a store for each bit of
/// their number. Element by element, the ends of narrow rows would be half of all the writes that L2 sees.
template <class T>
__device__ __forceinline__ void store_end(T* first, const Packet<T, 8>& packet, unsigned missing) {
  const uint4 words = packet.chunks[0];
  const bool leading = (missing & 1U) == 0;
  const unsigned count = 8 - __popc(missing);
  const auto word_of = [&](unsigned lane) {
    const unsigned low = (lane & 2U) == 0 ? words.x : words.y;
    const unsigned high = (lane & 2U) == 0 ? words.z : words.w;
    return lane < 4 ? low : high;
  };
  if ((count & 4U) != 0) {
    *reinterpret_cast<uint2*>(first + (leading ? 0 : 4)) =
        leading ? uint2{words.x, words.y} : uint2{words.z, words.w};
  }
  const unsigned pair = leading ? count & 4U : 8 - (count & 6U);
  if ((count & 2U) != 0) *reinterpret_cast<unsigned*>(first + pair) = word_of(pair);
  const unsigned single = leading ? count & 6U : 8 - count;
  if ((count & 1U) != 0) first[single] = {static_cast<std::uint16_t>(word_of(single) >> (leading ? 0 : 16))};
}

/// Rounds and writes the lanes that are on the row.
template <class T, int Lanes, bool KnownAligned = false>
__device__ __forceinline__ void store(T* row, const Slice<Lanes>& slice,
                                      const std::type_identity_t<Floats<Lanes>>& values) {
  const auto packet = Packet<T, Lanes>::rounded(values);
  T* first = row + slice.column;
  if (slice.full() && (KnownAligned || is_packet_aligned(first))) {
    *reinterpret_cast<Packet<T, Lanes>*>(first) = packet;
    return;
  }
  if constexpr (sizeof(T) == 2) {
    if (KnownAligned ? slice.has(0) || slice.has(Lanes - 1) || slice.empty()
                     : is_packet_aligned(first) && slice.has(0) != slice.has(Lanes - 1)) {
      store_end(first, packet, slice.missing);
      return;
    }
  }
#pragma unroll
  for (int lane = 0; lane < Lanes; ++lane) {
    if (slice.has(lane)) first[lane] = packet.element(lane);
  }
}

/// For the output that leads the frame, whose packets are all aligned.
template <class T, int Lanes>
__device__ __forceinline__ void store_leader(T* row, const Slice<Lanes>& slice,
                                             const std::type_identity_t<Floats<Lanes>>& values) {
  store<T, Lanes, true>(row, slice, values);
}

/// A slice of a per-column vector of any floating dtype, with zeros off the row or if there is no vector.
/// Loading does not wait for the data and `floats` does, so several loads can be in flight together.
template <int Lanes>
struct ColumnValues {
  cuda::std::array<unsigned, Lanes> words;  ///< One for each lane, or 16-bit lanes in pairs if `paired`.
  bool paired;

  static __device__ __forceinline__ ColumnValues load(const Vector& vector, const Slice<Lanes>& slice) {
    ColumnValues values{};
    if (!vector) return values;
    const auto load_as = [&]<class Bits>(Bits) {
      constexpr int kWords = Lanes * sizeof(Bits) / sizeof(unsigned);
      const Bits* first = &vector.at<Bits>(slice.column);
      constexpr bool kWholeChunks = kWords > 0 && kWords % 4 == 0;
      if (kWholeChunks && slice.full() && vector.stride == 1 && is_packet_aligned(first)) {
        values.paired = kWords < Lanes;
        if constexpr (kWholeChunks) {
          const auto packet = Packet<float, kWords>::load(reinterpret_cast<const float*>(first));
#pragma unroll
          for (int word = 0; word < kWords; ++word) values.words[word] = packet.word(word);
        }
      } else {
#pragma unroll
        for (int lane = 0; lane < Lanes; ++lane) {
          if (slice.has(lane)) values.words[lane] = first[lane * vector.stride];
        }
      }
    };
    if (vector.dtype == DType::kFloat32) {
      load_as(std::uint32_t{});
    } else {
      load_as(std::uint16_t{});
    }
    return values;
  }

  [[nodiscard]] __device__ __forceinline__ Floats<Lanes> floats(DType dtype) const {
    Floats<Lanes> values;
    const auto convert = [&]<class T>(T) {
#pragma unroll
      for (int lane = 0; lane < Lanes; ++lane) {
        const unsigned bits = paired ? words[lane / 2] >> (16 * (lane % 2)) : words[lane];
        values[lane] = to_float(T{static_cast<std::uint16_t>(bits)});
      }
    };
    if (dtype == DType::kBFloat16) {
      convert(BFloat16{});
    } else if (dtype == DType::kFloat16) {
      convert(Float16{});
    } else {
#pragma unroll
      for (int lane = 0; lane < Lanes; ++lane) values[lane] = __uint_as_float(words[lane]);
    }
    return values;
  }
};

template <int Lanes>
__device__ __forceinline__ Floats<Lanes> load_columns(const Vector& vector, const Slice<Lanes>& slice) {
  return ColumnValues<Lanes>::load(vector, slice).floats(vector.dtype);
}

/// The row inputs of a kernel, with element types Ts, read together a packet at a time.
template <int Lanes, class... Ts>
struct Inputs {
  static constexpr int kLanes = Lanes;
  static constexpr int kChunks = (Packet<Ts, Lanes>::kChunks + ...);
  using Readers = cuda::std::tuple<RowReader<Ts, Lanes>...>;
  using Packets = cuda::std::tuple<Packet<Ts, Lanes>...>;
  using Values = cuda::std::array<Floats<Lanes>, sizeof...(Ts)>;

  cuda::std::array<FramedRows, sizeof...(Ts)> framed;

  template <class... Tensors>
  static Inputs in(const Frame& frame, const Tensors&... rows) {
    static_assert(sizeof...(Tensors) == sizeof...(Ts));
    return {{frame.frame(rows)...}};
  }

  /// Calls `body(std::integral_constant<int, i>{})` for each input i.
  template <class Body>
  static __device__ __forceinline__ void for_each(const Body& body) {
    [&]<int... I>(cuda::std::integer_sequence<int, I...>) {
      (body(cuda::std::integral_constant<int, I>{}), ...);
    }(cuda::std::make_integer_sequence<int, sizeof...(Ts)>{});
  }

  [[nodiscard]] __device__ __forceinline__ Readers readers(Index row) const {
    Readers result;
    for_each([&](auto i) {
      auto& reader = cuda::std::get<i.value>(result);
      reader = reader.of(framed[i.value], row);
    });
    return result;
  }

  static __device__ __forceinline__ Packets load(const Readers& readers, const Slice<Lanes>& slice) {
    Packets packets;
    for_each([&](auto i) { cuda::std::get<i.value>(packets) = cuda::std::get<i.value>(readers).load(slice); });
    return packets;
  }

  /// Lanes off the row hold anything.
  static __device__ __forceinline__ Values unpack(const Packets& packets) {
    Values values;
    for_each([&](auto i) { values[i.value] = cuda::std::get<i.value>(packets).floats(); });
    return values;
  }
};

}  // namespace warpsmith
