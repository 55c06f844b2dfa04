#pragma once

// Checks the arguments that every kind of grouped product has, and builds its GemmCall.

#include "core/checks.hpp"
#include "gemm/gemm.hpp"

namespace warpsmith {

/// Set `call.a`, then the rows, then `call.b`, then the rest.
class CallBuilder {
 public:
  /// `dtype` is that of the bias and the results.
  CallBuilder(std::string_view op, Device device, DType dtype)
      : check(op, device), device_(device), dtype_(dtype) {}

  /// The last two axes of a tensor that `argument` has checked.
  static Matrices matrix(const Argument& argument, const OptionalTensor& tensor);

  /// The extents alone.
  [[nodiscard]] Matrices sized(std::string_view name, Index rows, Index columns) const;

  void set_rows(const std::optional<Groups>& groups, const OptionalTensor& gather);
  void set_bias(const OptionalTensor& bias);
  [[nodiscard]] Vector per_group(std::string_view name, const OptionalTensor& tensor, DType dtype) const;

  void set_store(const TensorView& out);
  void set_scatter(const GroupedScatter& tensors);
  /// Without its results.
  void set_glu(const GluOptions& options);
  void set_glu(const GroupedGlu& tensors, const GluOptions& options);
  void set_glu_backward(const GroupedGluBackward& tensors, const GluOptions& options);
  void set_exponentials(const HeadExponentials& tensors);
  void set_weight_gradient(const TensorView& out, const OptionalTensor& out_pointers, bool accumulate);

  /// Does nothing where values on the device are not checked.
  void require_valid_bounds(const Execution& execution) const;

  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] DType dtype() const { return dtype_; }

  Arguments check;
  GemmCall call;

 private:
  /// A result with a row for each row of the groups.
  [[nodiscard]] Matrices tall_output(std::string_view name, const OptionalTensor& tensor, DType dtype,
                                     Index columns) const;
  [[nodiscard]] Vector per_row(std::string_view name, const OptionalTensor& tensor, DType dtype) const;
  void set_activation(Epilogue epilogue, const GluOptions& options);

  Device device_;
  DType dtype_;
};

}  // namespace warpsmith
