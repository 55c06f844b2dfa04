#pragma once

#include <initializer_list>
#include <limits>
#include <span>
#include <string>
#include <string_view>

#include "core/base.hpp"
#include "core/operands.hpp"
#include "warpsmith/tensor.hpp"

namespace warpsmith {

/// The most of anything that is numbered in int32, with room for a loop to step past the last.
inline constexpr Index kMaxCount = std::numeric_limits<std::int32_t>::max() - (1 << 16);

std::string format_shape(std::span<const Index> shape);

/// An axis of one element is never stepped along, so it gets a stride that spoils no test of the layout.
inline Index used_stride(const TensorView& tensor, int axis, Index if_single = 0) {
  return tensor.size(axis) > 1 ? tensor.stride(axis) : if_single;
}

TensorView with_last_axes_swapped(const TensorView& tensor);

/// One tensor argument of a call. Each check throws an Error that names the op, the argument, what came and
/// what was expected. An absent argument passes every check and converts to an absent operand.
class Argument {
 public:
  Argument(std::string_view op, std::string_view name, const TensorView* tensor, Device device);

  Argument& floating();
  /// Any dtype whose size is known, for ops that only move bits.
  Argument& sized();
  Argument& dtype(DType expected) { return dtype({expected}); }
  Argument& dtype(std::initializer_list<DType> expected);
  Argument& rank(int lowest, int highest);
  Argument& shape(std::span<const Index> expected);
  Argument& shape(std::initializer_list<Index> expected) { return shape(std::span(expected)); }
  Argument& like(const TensorView& other) { return dtype(other.dtype()).shape(other.shape()); }
  /// No two elements may share memory, a row must be contiguous, and rows() must be evenly spaced.
  Argument& output();

  [[nodiscard]] Rows rows() const;
  /// A tensor of rank 1, or a single value repeated.
  [[nodiscard]] Vector vector() const;
  /// The memory of a tensor of any shape, which must be contiguous.
  template <class T>
  [[nodiscard]] T* contiguous() const {
    const Rows all = rows();
    if (all.count * all.width > 0 && !all.dense()) {
      reject(ErrorKind::kValue, "has gaps or permuted axes, expected a contiguous tensor");
    }
    return static_cast<T*>(all.data);
  }
  /// Scratch memory, which must be contiguous and aligned to 16 bytes.
  [[nodiscard]] void* workspace(Index bytes);

  template <class... Parts>
  [[noreturn]] void reject(ErrorKind kind, const Parts&... parts) const {
    fail(kind, op_, ": ", name_, " ", parts...);
  }

 private:
  std::string_view op_;
  std::string_view name_;
  const TensorView* tensor_;
  bool is_output_ = false;
};

/// Makes the Arguments of one call, which must all be on one device.
class Arguments {
 public:
  Arguments(std::string_view op, Device device) : op_(op), device_(device) {}

  Argument operator()(std::string_view name, const TensorView& tensor) const {
    return {op_, name, &tensor, device_};
  }
  Argument operator()(std::string_view name, const OptionalTensor& tensor) const {
    return {op_, name, tensor ? &*tensor : nullptr, device_};
  }

  /// Throws "<op>: <parts>" unless `holds`.
  template <class... Parts>
  void require(bool holds, const Parts&... parts) const {
    if (!holds) fail(ErrorKind::kValue, op_, ": ", parts...);
  }

  void require_finite(std::string_view name, float value) const;
  /// It must be finite too.
  void require_not_negative(std::string_view name, float value) const;
  void require_between(std::string_view name, Index value, Index lowest, Index highest = kMaxCount) const;

 private:
  std::string_view op_;
  Device device_;
};

}  // namespace warpsmith
