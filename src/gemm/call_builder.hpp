#pragma once

// Checks the arguments that every kind of grouped product has, and builds its GemmCall.

#include "core/checks.hpp"
#include "gemm/gemm.hpp"

namespace warpsmith {

template <class... Functions>
struct Overloaded : Functions... {  // NOLINT(misc-multiple-inheritance)
  using Functions::operator()...;
};

/// The two halves of `matmul`. Errors begin with `op`.
MatmulOutcome multiply_floats(std::string_view op, const Product& product, const Output& output,
                              const MatmulOptions& options, const Execution& execution);
MatmulOutcome multiply_quantized(std::string_view op, const Product& product, const Output& output,
                                 const MatmulOptions& options, const Execution& execution);

/// Whether a · weightᵀ, into new memory, would go to the sm90 backend and be taken.
bool suits_hopper(const TensorView& a, const TensorView& weight);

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
  /// The bias, alpha, tail, residual and workspace. The tail must have `tail_dtype`.
  void set_steps(const Product& product, DType tail_dtype);
  [[nodiscard]] Vector per_group(std::string_view name, const OptionalTensor& tensor, DType dtype) const;

  /// Of a result that is cast it sets only the extents.
  void set_output(const Output& output);
  void set_weight_gradient(const TensorView& out, const OptionalTensor& out_pointers, bool accumulate);

  /// Does nothing where values on the device are not checked.
  void require_valid_bounds(const Execution& execution) const;

  /// For a call that no kernel takes whole: throws with `reason`, unless the caller has separate steps.
  [[nodiscard]] MatmulOutcome refuse(const MatmulOptions& options, std::string_view reason) const;

  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] DType dtype() const { return dtype_; }

  Arguments check;
  GemmCall call;
  Index workspace_bytes = 0;

 private:
  void set(const output::Store& output);
  void set(const output::Scatter& output);
  void set(const output::Glu& output);
  void set(const output::GluCast& output);
  void set(const output::GluBackward& output);
  void set(const output::Exponentials& output);
  void set(const output::ExponentialsCast& output);

  /// A result with a row for each row of the groups.
  [[nodiscard]] Matrices tall_output(std::string_view name, const OptionalTensor& tensor, DType dtype,
                                     Index columns) const;
  [[nodiscard]] Vector per_row(std::string_view name, const OptionalTensor& tensor, DType dtype) const;
  void set_exponentials(const TensorView& target, const TensorView& runs, const TensorView& picked);
  void set_activation(Epilogue epilogue, const GluOptions& options);

  Device device_;
  DType dtype_;
};

}  // namespace warpsmith
