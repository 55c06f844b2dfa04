#pragma once

// How kernels read a run of N values of a Source. A reader has `load`, which does not wait for the data so that
// several loads can be in flight together, and `values`, which does.

#include "device/block_reduce.cuh"
#include "device/packet.cuh"
#include "quant/source.hpp"

namespace warpsmith::quant {

/// With zeros from column `end` on.
template <class T, int N>
__device__ __forceinline__ Packet<T, N> load_packet(const Matrix& matrix, Index row, Index column, Index end) {
  const T* start = &matrix.at<T>(row, 0);
  if (matrix.column_stride == 1 && column + N <= end && is_packet_aligned(start + column)) {
    return Packet<T, N>::load(start + column);
  }
  return Packet<T, N>::gather(start, matrix.column_stride, Slice<N>::at(column, end));
}

template <class T, int N>
struct FloatReader {
  static constexpr int kValues = N;
  static constexpr bool kIsSwiglu = false;

  Packet<T, N> packet;

  __device__ __forceinline__ void load(const Source& source, Index row, Index column) {
    packet = load_packet<T, N>(source.floats, row, column, source.columns);
  }

  __device__ __forceinline__ Floats<N> values(const Source& /*source*/, const SourceRow& /*row*/, Index /*column*/,
                                              ClampCounts& /*counts*/) const {
    return packet.floats();
  }
};

template <class T, int N>
struct SwigluReader {
  static constexpr int kValues = N;
  static constexpr bool kIsSwiglu = true;

  Packet<T, N> gate;
  Packet<T, N> up;

  __device__ __forceinline__ void load(const Source& source, Index row, Index column) {
    gate = load_packet<T, N>(source.floats, row, column, source.columns);
    up = load_packet<T, N>(source.floats, row, source.columns + column, 2 * source.columns);
  }

  __device__ __forceinline__ Floats<N> values(const Source& source, const SourceRow& row, Index /*column*/,
                                              ClampCounts& counts) const {
    const Floats<N> gates = gate.floats();
    const Floats<N> ups = up.floats();
    if (source.clamp_counts != nullptr) {
#pragma unroll
      for (int i = 0; i < N; ++i) counts.add(gates[i], ups[i], source.limit);
    }
    return source.activation<N>(gates, ups, row.number);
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

template <int N>
struct CodeReader {
  static constexpr int kValues = N;
  static constexpr bool kIsSwiglu = false;

  CodeRunReader<N> run;

  __device__ __forceinline__ void load(const Source& source, Index row, Index column) {
    run.load(source.codes, row, column);
  }

  __device__ __forceinline__ Floats<N> values(const Source& source, const SourceRow& row, Index column,
                                              ClampCounts& /*counts*/) const {
    return run.values(source.codes, row.index, column, source.columns);
  }
};

/// Calls `body(Reader{})` with the reader of a source.
WS_CALLS_EITHER_SIDE
template <int N, class Body>
WS_HOST_DEVICE void with_reader(const Source& source, const Body& body) {
  const DType dtype = source.floats.dtype;
  if (source.quantized) return body(CodeReader<N>{});
  if (source.swiglu) {
    if (dtype == DType::kBFloat16) return body(SwigluReader<BFloat16, N>{});
    return dtype == DType::kFloat16 ? body(SwigluReader<Float16, N>{}) : body(SwigluReader<float, N>{});
  }
  if (dtype == DType::kBFloat16) return body(FloatReader<BFloat16, N>{});
  return dtype == DType::kFloat16 ? body(FloatReader<Float16, N>{}) : body(FloatReader<float, N>{});
}

/// A run on its way from any row and column, in the source or past its edges, where the values are +0.
template <class Reader>
class PendingRun {
 public:
  static constexpr int kValues = Reader::kValues;
  /// How many a thread needs to keep 64 bytes in flight.
  static constexpr int kBatch = sizeof(Reader) < 64 ? 64 / sizeof(Reader) : 1;

  __device__ __forceinline__ void load(const Source& source, const SourceRow& row, Index column) {
    row_ = column < source.columns ? row : SourceRow{};
    if (row_.index >= 0) reader_.load(source, row_.index, column);
  }

  __device__ __forceinline__ Floats<kValues> values(const Source& source, Index column, ClampCounts& counts) const {
    Floats<kValues> result;
    if (row_.index >= 0) {
      result = reader_.values(source, row_, column, counts);
      if (column + kValues <= source.columns) return result;
    } else {
      result.fill(row_.number);
    }
    const int inside = static_cast<int>(min(source.columns - column, Index{kValues}));
#pragma unroll
    for (int i = 0; i < kValues; ++i) result[i] = i < inside ? result[i] : 0.0F;
    return result;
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
    count = block_reduce(count, [](auto a, auto b) { return a + b; });
    if (threadIdx.x == 0 && count != 0)
      atomicAdd(reinterpret_cast<unsigned long long*>(source.clamp_counts) + index, count);
  };
  add(0, counts.gate);
  add(1, counts.up_above);
  add(2, counts.up_below);
}

}  // namespace warpsmith::quant
