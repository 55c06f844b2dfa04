#include "core/registry.hpp"
#include "gemm/call_builder.hpp"
#include "gemm/scaled/call.hpp"
#include "quant/fused_output.hpp"
#include "warpsmith/scaled_gemm.hpp"

namespace warpsmith {
namespace {

const Op<scaled::Kernels> kScaledMm("scaled_mm", {
                                                     {&kCpuBackend, &scaled::kCpu},
#ifdef WARPSMITH_WITH_CUDA
                                                     {&kCudaBackend, &scaled::kCuda},
#endif
#ifdef WARPSMITH_WITH_CUTLASS
                                                     {&kSm90Backend, &scaled::kSm90},
#endif
                                                 });

class ScaledBuilder : public CallBuilder {
 public:
  /// `result` gives the dtype of them all.
  ScaledBuilder(std::string_view op, const Quantized& b, std::string_view name, const OptionalTensor& result)
      : CallBuilder(op, quant::device_of(b), result ? result->dtype() : DType::kBFloat16) {
    scaled_.b = quant::checked_input(check, "b", b);
    check(name, result).floating();
  }

  void set_product(const ScaledProduct& product) {
    if (const auto* floats = std::get_if<TensorView>(&product.a)) {
      call.a = matrix(check("a", *floats).floating().rank(2, 2), *floats);
    } else {
      set_a(std::get<Quantized>(product.a));
    }
    set_rows(product.groups, product.gather);
    set_stack(product);
    set_bias(product.bias);
    call.alpha.a.by_group = per_group("alpha", product.alpha, DType::kFloat32);
    set_workspace(product.workspace);
  }

  void set_operands(const ScaledWeightGradient& tensors) {
    set_a(tensors.a);
    set_rows(tensors.groups, {});
    check.require(tensors.b.rows == tensors.a.rows, "b has ", tensors.b.rows, " rows, expected the ",
                  tensors.a.rows, " of a");
    call.b = sized("b", tensors.b.rows, tensors.b.columns);
    call.sums_rows = true;
    call.alpha.a.by_group = per_group("a_scale", tensors.a_scale, DType::kFloat32);
    call.alpha.b.by_group = per_group("b_scale", tensors.b_scale, DType::kFloat32);
    set_workspace(tensors.workspace);
    scaled_.gemm = call;
    if (scaled_.keeps_hadamard()) require_bounds_on(quant::kRun, true, "a Hadamard transform");
    if (!tensors.scales_by_group) return;
    scaled_.scales_by_group = true;
    require_swizzled_by_group("a", tensors.a.format);
    require_swizzled_by_group("b", tensors.b.format);
  }

  void set_casts(const QuantizedGlu& tensors) {
    call.out = {.rows = call.groups.rows, .columns = call.b.columns / 2, .dtype = dtype()};
    scaled_.y = cast("y", tensors.y, call.out.columns);
    if (tensors.preactivation)
      scaled_.preactivation = cast("preactivation", *tensors.preactivation, call.b.columns);
  }

  Index run(const Execution& execution) {
    scaled_.gemm = call;
    const Purpose purpose = scaled_.workspace_bytes >= 0 ? Purpose::kWork : Purpose::kQuestion;
    if (purpose == Purpose::kWork) require_valid_bounds(execution);
    return kScaledMm.run(&scaled::Kernels::multiply, scaled_, device(), execution, purpose);
  }

 private:
  void set_a(const Quantized& a) {
    scaled_.a = quant::checked_input(check, "a", a);
    call.a = sized("a", a.rows, a.columns);
  }

  void set_stack(const ScaledProduct& product) {
    const Matrices stack = sized("b", product.b.rows, product.b.columns);
    const int count = call.groups.count;
    check.require(count == 0 ? stack.rows == 0 : stack.rows % count == 0, "b has ", stack.rows,
                  " rows, expected the same number for each of the ", count, " groups");
    // With no groups, nothing shows how high a matrix would be.
    const Index pitch = count == 0 ? product.matrix_rows.value_or(0) : stack.rows / count;
    const Index rows = product.matrix_rows.value_or(pitch);
    check.require(rows >= 0 && rows <= pitch, "matrix_rows is ", rows, ", expected 0 to ", pitch);
    call.b = product.transposes_b ? sized("b", stack.columns, rows) : sized("b", rows, stack.columns);
    check.require(call.b.rows == call.a.columns, "b has matrices of ", call.b.rows, " inputs, expected the ",
                  call.a.columns, " columns of a");
    scaled_.transposes_b = product.transposes_b;
    scaled_.stack_pitch = static_cast<int>(pitch);
  }

  void set_workspace(const OptionalTensor& workspace) {
    if (!workspace) return;
    scaled_.workspace = check("workspace", workspace).workspace(workspace->numel());
    scaled_.workspace_bytes = workspace->numel();
  }

  /// Groups must start on multiples of `rows`, and may have to end on them.
  void require_bounds_on(int rows, bool ends_too, std::string_view reason) {
    GroupTable& table = call.groups;
    const bool masked = table.capacity >= 0;
    const int step = masked ? table.capacity : table.alignment;
    check.require(step % rows == 0 || (!masked && rows % step == 0),
                  masked ? "each group's capacity is " : "alignment is ", step, ", expected a multiple ",
                  masked ? "" : "or a divisor ", "of ", rows, " for ", reason);
    if (table.bounds && (ends_too || step % rows != 0)) table.granule = std::max(table.granule, rows);
  }

  void require_swizzled_by_group(std::string_view name, const QuantFormat& format) {
    check.require(format.layout == ScaleLayout::kSwizzled && format.transposed_scales &&
                      format.block_columns == 1 && format.block_rows != QuantFormat::kWhole,
                  name, " has another format, expected G x 1 blocks with swizzled, transposed scales, since",
                  " scales_by_group is set");
    require_bounds_on(4 * format.block_rows, false, "scales_by_group");
  }

  [[nodiscard]] quant::Encoded cast(std::string_view name, const Quantized& tensor, Index columns) const {
    quant::Encoded encoded = quant::checked_fused_output(check, name, tensor, call.groups.rows, columns);
    check.require(!encoded.stochastic && !encoded.lossless(), name,
                  " is stochastic or lossless, expected a format that rounds floats to nearest");
    encoded.fast_math = encoded.fast_math && dtype() == DType::kBFloat16;
    return encoded;
  }

  scaled::Call scaled_;
};

}  // namespace

std::int64_t scaled_mm(const ScaledProduct& product, const TensorView& out, const Execution& execution) {
  ScaledBuilder builder("scaled_mm", product.b, "out", out);
  builder.set_product(product);
  builder.set_store(out);
  return builder.run(execution);
}

std::int64_t scaled_mm_scatter(const ScaledProduct& product, const GroupedScatter& tensors,
                               const Execution& execution) {
  const bool by_bias = product.bias && tensors.out.dtype() == DType::kFloat32;
  ScaledBuilder builder("scaled_mm_scatter", product.b, by_bias ? "bias" : "out",
                        by_bias ? product.bias : tensors.out);
  builder.set_product(product);
  builder.set_scatter(tensors);
  return builder.run(execution);
}

std::int64_t scaled_mm_glu(const ScaledProduct& product, const GroupedGlu& tensors, const GluOptions& options,
                           const Execution& execution) {
  ScaledBuilder builder("scaled_mm_glu", product.b, "y", tensors.y);
  builder.set_product(product);
  builder.set_glu(tensors, options);
  return builder.run(execution);
}

std::int64_t scaled_mm_glu_quantize(const ScaledProduct& product, const QuantizedGlu& tensors,
                                    const GluOptions& options, const Execution& execution) {
  ScaledBuilder builder("scaled_mm_glu_quantize", product.b, "bias", product.bias);
  builder.set_product(product);
  builder.set_glu(options);
  builder.set_casts(tensors);
  return builder.run(execution);
}

std::int64_t scaled_mm_glu_backward(const ScaledProduct& product, const GroupedGluBackward& tensors,
                                    const GluOptions& options, const Execution& execution) {
  ScaledBuilder builder("scaled_mm_glu_backward", product.b, "preactivation", tensors.preactivation);
  builder.set_product(product);
  builder.set_glu_backward(tensors, options);
  return builder.run(execution);
}

std::int64_t scaled_weight_gradient(const ScaledWeightGradient& tensors, bool accumulate,
                                    const Execution& execution) {
  ScaledBuilder builder("scaled_weight_gradient", tensors.b, "out", tensors.out);
  builder.set_operands(tensors);
  if (accumulate) builder.check("out", tensors.out).dtype(DType::kFloat32);
  builder.set_weight_gradient(tensors.out, tensors.out_pointers, accumulate);
  return builder.run(execution);
}

}  // namespace warpsmith
