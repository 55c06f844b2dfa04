#pragma once

#include <initializer_list>
#include <span>
#include <string>
#include <string_view>

#include "core/base.hpp"
#include "core/operands.hpp"
#include "warpsmith/tensor.hpp"

namespace warpsmith {

std::string format_shape(std::span<const Index> shape);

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

 private:
  std::string_view op_;
  Device device_;
};

}  // namespace warpsmith
