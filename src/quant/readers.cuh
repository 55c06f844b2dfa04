#pragma once

// How kernels read a run of a Source. A reader has `load`, which does not wait for the data so that
// several loads can be in flight together, and `values`, which does. `Exact` is a type that holds those.

#include "device/block_reduce.cuh"
#include "device/packet.cuh"
#include "quant/source.hpp"

namespace warpsmith::quant {

/// With zeros from column `end` on. `aligned` says that a run which is whole lies in aligned packets.
template <class T, int N>
__device__ __forceinline__ Packet<T, N> load_packet(const Matrix& matrix, bool aligned, Index row, Index column,
                                                    Index end) {
  const T* start = &matrix.at<T>(row, 0);
  if (aligned && column + N <= end) return Packet<T, N>::load(start + column);
  Index stride = matrix.column_stride;
  asm volatile("" : "+l"(stride), "+l"(column));  // Or the lanes' offsets are hoisted out of loops, into registers.
  return Packet<T, N>::gather(start, stride, Slice<N>::at(column, end));
}

template <class T>
struct FloatReader {
  using Exact = T;
  static constexpr bool kIsSwiglu = false;

  Packet<T, kRun> packet;

  __device__ __forceinline__ void load(const Source& source, Index row, Index column) {
    packet = load_packet<T, kRun>(source.floats, source.aligned, row, column, source.columns);
  }

  __device__ __forceinline__ Floats<kRun> values(const Source& /*source*/, const SourceRow& /*row*/,
                                                 Index /*column*/, ClampCounts& /*counts*/) const {
    return packet.floats();
  }
};

template <class T>
struct SwigluReader {
  using Exact = float;
  static constexpr bool kIsSwiglu = true;

  Packet<T, kRun> gate;
  Packet<T, kRun> up;

  __device__ __forceinline__ void load(const Source& source, Index row, Index column) {
    gate = load_packet<T, kRun>(source.floats, source.aligned, row, column, source.columns);
    up = load_packet<T, kRun>(source.floats, source.aligned, row, source.columns + column, 2 * source.columns);
  }

  /// For a run that is whole and aligned.
  __device__ __forceinline__ void load_whole(const Source& source, Index row, Index column) {
    const T* first = &source.floats.at<T>(row, 0) + column;
    gate = Packet<T, kRun>::load(first);
    up = Packet<T, kRun>::load(first + source.columns);
  }

  __device__ __forceinline__ Floats<kRun> values(const Source& source, const SourceRow& row, Index /*column*/,
                                                 ClampCounts& counts) const {
    const Floats<kRun> gates = gate.floats();
    const Floats<kRun> ups = up.floats();
    if (source.clamp_counts != nullptr) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) counts.add(gates[i], ups[i], source.limit);
    }
    return source.activation<kRun>(gates, ups, row.number);
  }
};

/// For any column, though only a multiple of N in data that is not transposed is quick.
template <int N>
struct CodeRunReader {
  CodedRun<N> run;

  static __device__ __forceinline__ bool is_stored_run(const Encoded& codes, Index column) {
    return !codes.transposed && (column & (N - 1)) == 0;
  }

  __device__ __forceinline__ void load(const Encoded& codes, Index row, Index column) {
    if (is_stored_run(codes, column)) run = CodedRun<N>::load(codes, row, column);
  }

  /// Values from column `end` on are anything.
  [[nodiscard]] __device__ __forceinline__ Floats<N> values(const Encoded& codes, Index row, Index column,
                                                            Index end) const {
    if (is_stored_run(codes, column)) return run.values(codes, row, column);
    return one_by_one<float, N>([&](int i) { return decoded_at(codes, row, min(column + i, end - 1)); });
  }
};

struct CodeReader {
  using Exact = float;
  static constexpr bool kIsSwiglu = false;

  CodeRunReader<kRun> run;

  __device__ __forceinline__ void load(const Source& source, Index row, Index column) {
    run.load(source.codes, row, column);
  }

  __device__ __forceinline__ Floats<kRun> values(const Source& source, const SourceRow& row, Index column,
                                                 ClampCounts& /*counts*/) const {
    return run.values(source.codes, row.index, column, source.columns);
  }
};

/// Calls `body(Reader{})` with the reader of a source.
WS_CALLS_EITHER_SIDE
template <class Body>
WS_HOST_DEVICE void with_reader(const Source& source, const Body& body) {
  const DType dtype = source.floats.dtype;
  if (source.quantized) return body(CodeReader{});
  if (source.swiglu) {
    if (dtype == DType::kBFloat16) return body(SwigluReader<BFloat16>{});
    return dtype == DType::kFloat16 ? body(SwigluReader<Float16>{}) : body(SwigluReader<float>{});
  }
  if (dtype == DType::kBFloat16) return body(FloatReader<BFloat16>{});
  return dtype == DType::kFloat16 ? body(FloatReader<Float16>{}) : body(FloatReader<float>{});
}

/// A run on its way from any row and column, in the source or past its edges, where the values are +0.
template <class Reader>
class PendingRun {
 public:
  /// How many a thread needs to keep 64 bytes in flight.
  static constexpr int kBatch = sizeof(Reader) < 64 ? 64 / sizeof(Reader) : 1;

  __device__ __forceinline__ void load(const Source& source, const SourceRow& row, Index column) {
    row_ = column < source.columns ? row : SourceRow{};
    if (row_.index >= 0) reader_.load(source, row_.index, column);
  }

  /// The values, rounded to T.
  template <class T>
  __device__ __forceinline__ Packet<T, kRun> packet(const Source& source, Index column, ClampCounts& counts) const {
    if constexpr (std::is_same_v<Reader, FloatReader<T>>) {
      if (row_.index >= 0) return reader_.packet;
    }
    Floats<kRun> result;
    if (row_.index >= 0) {
      result = reader_.values(source, row_, column, counts);
    } else {
      result.fill(row_.number);
    }
    return Packet<T, kRun>::rounded(zero_after<kRun>(result, source.columns - column));
  }

 private:
  Reader reader_;
  SourceRow row_;
};

/// Adds a block's counts to the caller's. Every thread calls it.
template <class Reader>
__device__ __forceinline__ void add_clamp_counts(const Source& source, const ClampCounts& counts) {
  if (!Reader::kIsSwiglu || source.clamp_counts == nullptr) return;
  const auto add = [&](int index, unsigned long long count) {
    __syncthreads();
    count = block_sum(count);
    if (threadIdx.x == 0 && count != 0)
      atomicAdd(reinterpret_cast<unsigned long long*>(source.clamp_counts) + index, count);
  };
  add(0, counts.gate);
  add(1, counts.up_above);
  add(2, counts.up_below);
}

}  // namespace warpsmith::quant
