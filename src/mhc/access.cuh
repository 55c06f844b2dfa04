#pragma once

// Two ways to reach runs of 8 columns. A kernel is written once for both, so layout never changes a result's bits.

#include <optional>

#include "device/packet.cuh"
#include "mhc/steps.hpp"

namespace warpsmith::mhc {

inline constexpr int kRun = 8;
using Run = Floats<kRun>;

/// For an operand of dtype T whose runs are all whole and aligned.
template <class T>
struct Packed {
  /// As it was loaded: nothing waits for the data until `floats`.
  using Raw = Packet<T, kRun>;

  static __device__ __forceinline__ bool is_fp32(const StreamRows&) { return std::is_same_v<T, float>; }
  static __device__ __forceinline__ bool is_bf16(const StreamRows&) { return std::is_same_v<T, BFloat16>; }

  /// One instruction, since the stride fits in 32 bits.
  static __device__ __forceinline__ Index row_offset(const StreamRows& operand, int row) {
    return Index{row} * static_cast<int>(operand.row_stride);
  }

  /// `offset` counts elements, and `columns` are those from there to the end of the stream, at least 1.
  static __device__ __forceinline__ Raw load(const StreamRows& operand, Index offset, Index /*columns*/) {
    return Raw::load(static_cast<const T*>(operand.data) + offset);
  }

  static __device__ __forceinline__ Run floats(const Raw& raw) { return raw.floats(); }

  /// Returns the values as they are stored.
  static __device__ __forceinline__ Raw store(const StreamRows& operand, Index offset, Index /*columns*/,
                                              const Run& values) {
    const Raw raw = Raw::rounded(values);
    auto* chunks = reinterpret_cast<uint4*>(static_cast<T*>(operand.data) + offset);
#pragma unroll
    for (int k = 0; k < Raw::kChunks; ++k) {
      // As an assignment, nvcc breaks some of these into words.
      const uint4& chunk = raw.chunks[k];
      asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(chunks + k), "r"(chunk.x), "r"(chunk.y),
                   "r"(chunk.z), "r"(chunk.w));
    }
    return raw;
  }
};

// These two are calls, which keeps the kernels for any layout small.

__device__ __noinline__ inline Run load_run(void* data, DType dtype, Index offset, Index stride, Index columns) {
  Run values;
  with_float_type(dtype, [&]<class T>(T) {
    const T* first = static_cast<const T*>(data) + offset;
    const bool whole = stride == 1 && columns >= kRun && is_packet_aligned(first);
    using Raw = Packet<T, kRun>;
    values = (whole ? Raw::load(first) : Raw::gather(first, stride, Slice<kRun>::at(0, columns))).floats();
  });
  return values;
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): a value stays in registers.
__device__ __noinline__ inline Run store_run(void* data, DType dtype, Index offset, Index columns, Run values) {
  with_float_type(dtype, [&]<class T>(T) {
    store<T, kRun>(static_cast<T*>(data) + offset, Slice<kRun>::at(0, columns), values);
    values = Packet<T, kRun>::rounded(values).floats();
  });
  return values;
}

/// For any dtype, strides and width. Columns past the end read as 0.
struct Loose {
  using Raw = Run;

  static __device__ __forceinline__ bool is_fp32(const StreamRows& operand) {
    return operand.dtype == DType::kFloat32;
  }

  static __device__ __forceinline__ bool is_bf16(const StreamRows& operand) {
    return operand.dtype == DType::kBFloat16;
  }

  static __device__ __forceinline__ Index row_offset(const StreamRows& operand, int row) {
    return row * operand.row_stride;
  }

  static __device__ __forceinline__ Raw load(const StreamRows& operand, Index offset, Index columns) {
    return load_run(operand.data, operand.dtype, offset, operand.column_stride, columns);
  }

  static __device__ __forceinline__ Run floats(const Raw& raw) { return raw; }

  static __device__ __forceinline__ Raw store(const StreamRows& operand, Index offset, Index columns,
                                              const Run& values) {
    return store_run(operand.data, operand.dtype, offset, columns, values);
  }
};

/// Whether some operands can all be read as Packed, and in which dtype. Absent ones do not count.
class Packing {
 public:
  explicit Packing(Index width) : whole_(width % kRun == 0) {}

  Packing& add(std::initializer_list<StreamRows> operands) {
    for (const StreamRows& operand : operands) {
      if (!operand) continue;
      whole_ = whole_ && operand.dtype == dtype_.value_or(operand.dtype) && operand.starts_on(kPacketBytes) &&
               operand.row_stride == static_cast<int>(operand.row_stride);
      dtype_ = operand.dtype;
    }
    return *this;
  }

  [[nodiscard]] bool allows(DType dtype) const { return whole_ && dtype == dtype_.value_or(dtype); }

 private:
  bool whole_;
  std::optional<DType> dtype_;
};

/// Calls `body(access)` with the quickest access to the operands.
template <class Body>
void with_access(const Packing& packing, const Body& body) {
  if (packing.allows(DType::kBFloat16)) {
    body(Packed<BFloat16>{});
  } else if (packing.allows(DType::kFloat16)) {
    body(Packed<Float16>{});
  } else if (packing.allows(DType::kFloat32)) {
    body(Packed<float>{});
  } else {
    body(Loose{});
  }
}

__device__ __forceinline__ Run scaled(float factor, Run values) {
#pragma unroll
  for (float& value : values) value *= factor;
  return values;
}

__device__ __forceinline__ void add(Run& sums, float factor, const Run& values) {
#pragma unroll
  for (int k = 0; k < kRun; ++k) sums[k] = fmaf(factor, values[k], sums[k]);
}

}  // namespace warpsmith::mhc
