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

  MatmulOutcome multiply(const Product& product, const Output& output, const MatmulOptions& options,
                         const Execution& execution) {
    using enum MatmulOutcome::Status;
    if (const auto* floats = std::get_if<TensorView>(&product.a)) {
      call.a = matrix(check("a", *floats).floating().rank(2, 2), *floats);
    } else {
      set_a(std::get<Quantized>(product.a));
    }
    set_rows(product.groups, product.gather);
    set_stack(std::get<Stack>(product.b));
    set_steps(product, DType::kBFloat16);
    set_output(output);
    if (const auto* casts = std::get_if<output::GluCast>(&output)) set_casts(*casts);
    if (const auto* casts = std::get_if<output::ExponentialsCast>(&output)) set_casts(*casts);
    if (call.has_tail() && (call.alpha || has_nvfp4())) {
      return refuse(options, "a tail came with alpha or NVFP4, whose factor would scale it too, expected neither");
    }
    scaled_.gemm = call;
    if (options.unless_slower &&
        !kScaledMm.run(&scaled::Kernels::is_quickest, scaled::Proposal{&scaled_}, device(), execution)) {
      return {kSlower};
    }
    const Index bytes = run(execution);
    if (workspace_bytes < bytes) return {kNeedsWorkspace, bytes};
    scaled_.workspace = call.workspace;
    scaled_.workspace_bytes = workspace_bytes;
    run(execution);
    return {kDone, bytes};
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

  void set_casts(const output::GluCast& tensors) {
    scaled_.y = cast("y", tensors.y, call.out.columns);
    if (tensors.preactivation)
      scaled_.preactivation = cast("preactivation", *tensors.preactivation, call.b.columns);
  }

  void set_casts(const output::ExponentialsCast& tensors) {
    check.require(!has_nvfp4(), "an operand is NVFP4, expected a format with no scale of a whole tensor");
    scaled_.y = cast("powers", tensors.powers, call.out.columns);
  }

  Index run(const Execution& execution) {
    scaled_.gemm = call;
    const Purpose purpose = scaled_.workspace_bytes >= 0 ? Purpose::kWork : Purpose::kQuestion;
    if (purpose == Purpose::kWork) require_valid_bounds(execution);
    return kScaledMm.run(&scaled::Kernels::multiply, scaled_, device(), execution, purpose);
  }

 private:
  [[nodiscard]] bool has_nvfp4() const { return scaled_.b.two_level() || (scaled_.a && scaled_.a->two_level()); }

  void set_a(const Quantized& a) {
    scaled_.a = quant::checked_input(check, "a", a);
    call.a = sized("a", a.rows, a.columns);
  }

  void set_stack(const Stack& b) {
    const Matrices stack = sized("b", b.values.rows, b.values.columns);
    const int count = call.groups.count;
    check.require(count == 0 ? stack.rows == 0 : stack.rows % count == 0, "b has ", stack.rows,
                  " rows, expected the same number for each of the ", count, " groups");
    // With no groups, nothing shows how high a matrix would be.
    const Index pitch = count == 0 ? b.matrix_rows.value_or(0) : stack.rows / count;
    const Index rows = b.matrix_rows.value_or(pitch);
    check.require(rows >= 0 && rows <= pitch, "matrix_rows is ", rows, ", expected 0 to ", pitch);
    call.b = b.transposed ? sized("b", stack.columns, rows) : sized("b", rows, stack.columns);
    check.require(call.b.rows == call.a.columns, "b has matrices of ", call.b.rows, " inputs, expected the ",
                  call.a.columns, " columns of a");
    check.require(
        b.first_column >= 0 && b.first_column <= call.b.columns && b.first_column % quant::kWidestBlock == 0,
        "first_column is ", b.first_column, ", expected a multiple of 128 from 0 to ", call.b.columns);
    check.require_between("most_columns", b.most_columns.value_or(0), 0);
    scaled_.first_column = static_cast<int>(b.first_column);
    call.b.columns =
        static_cast<int>(std::min(call.b.columns - b.first_column, b.most_columns.value_or(kMaxCount)));
    scaled_.transposes_b = b.transposed;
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

/// The argument whose dtype all the results have, with its name.
using Named = std::pair<std::string_view, OptionalTensor>;

Named typed_result(const Product& product, const Output& output) {
  return std::visit(
      Overloaded{[](const output::Store& store) { return Named("out", store.out); },
                 [&](const output::Scatter& scatter) {
                   const OptionalTensor& narrow = product.bias ? product.bias : product.residual;
                   return narrow && scatter.out.dtype() == DType::kFloat32 ? Named("bias", narrow)
                                                                           : Named("out", scatter.out);
                 },
                 [](const output::Glu& glu) { return Named("y", glu.y); },
                 [&](const output::GluCast&) { return Named("bias", product.bias); },
                 [](const output::GluBackward& glu) { return Named("preactivation", glu.preactivation); },
                 [](const output::ExponentialsCast&) { return Named("powers", std::nullopt); },
                 [](const output::Exponentials&) -> Named {
                   fail(ErrorKind::kType, "head_exponentials: b is quantized, expected bfloat16");
                 }},
      output);
}

}  // namespace

MatmulOutcome multiply_quantized(std::string_view op, const Product& product, const Output& output,
                                 const MatmulOptions& options, const Execution& execution) {
  const auto [name, result] = typed_result(product, output);
  return ScaledBuilder(op, std::get<Stack>(product.b).values, name, result)
      .multiply(product, output, options, execution);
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
