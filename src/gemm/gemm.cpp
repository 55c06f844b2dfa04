#include "gemm/gemm.hpp"

#include <vector>

#include "core/checks.hpp"
#include "core/host_values.hpp"

namespace warpsmith {
namespace {

const Op<GemmKernels> kGroupedMm("grouped_mm", {
                                                   {&kCpuBackend, &kGemmCpu},
#ifdef WARPSMITH_WITH_CUDA
                                                   {&kCudaBackend, &kGemmCuda},
#endif
#ifdef WARPSMITH_WITH_CUTLASS
                                                   {&kSm90Backend, &kGemmSm90},
#endif
                                               });

constexpr Index kMaxExtent = Index{1} << 30U;

/// Builds a GemmCall from checked arguments, and runs it.
class CallBuilder {
 public:
  CallBuilder(std::string_view op, const TensorView& a) : check(op, a.device()), device_(a.device()) {
    call.a = matrix(check("a", a).floating().rank(2, 2), a);
  }

  /// The last two axes of a tensor that `argument` has checked.
  static Matrices matrix(const Argument& argument, const OptionalTensor& tensor) {
    if (!tensor) return {};
    require_indexable(argument, *tensor);
    return {.data = tensor->data(),
            .rows = static_cast<int>(tensor->size(-2)),
            .columns = static_cast<int>(tensor->size(-1)),
            .row_stride = tensor->stride(-2),
            .column_stride = tensor->stride(-1),
            .group_stride = tensor->rank() == 3 ? tensor->stride(0) : 0,
            .dtype = tensor->dtype()};
  }

  /// A result with a row for each row of the groups.
  [[nodiscard]] Matrices tall_output(std::string_view name, const OptionalTensor& tensor, DType dtype,
                                     Index columns) const {
    return matrix(check(name, tensor).dtype(dtype).shape({call.groups.rows, columns}).output(), tensor);
  }

  [[nodiscard]] Vector per_row(std::string_view name, const OptionalTensor& tensor, DType dtype) const {
    return check(name, tensor).dtype(dtype).shape({call.groups.rows}).vector();
  }

  void set_rows(const Groups& groups, const OptionalTensor& gather) {
    Argument index = check("gather", gather).dtype(DType::kInt32).rank(1, 1);
    if (gather) require_indexable(index, *gather);
    call.gather = index.vector();
    Argument bounds = check(groups.masked ? "counts" : "ends", groups.bounds).dtype(DType::kInt32).rank(1, 1);
    require_indexable(bounds, groups.bounds);
    check.require(groups.alignment >= 1 && groups.alignment <= kMaxExtent, "alignment is ", groups.alignment,
                  ", expected 1 to ", kMaxExtent);
    GroupTable& table = call.groups;
    table = {.bounds = bounds.vector(),
             .count = static_cast<int>(groups.bounds.size(0)),
             .rows = gather ? static_cast<int>(gather->size(0)) : call.a.rows,
             .alignment = static_cast<int>(groups.alignment)};
    if (!groups.masked || table.count == 0) return;
    check.require(groups.alignment == 1, "alignment is ", groups.alignment, ", expected 1 with counts");
    check.require(table.rows % table.count == 0, "a has ", table.rows, " rows, expected a multiple of the ",
                  table.count, " counts");
    table.capacity = table.rows / table.count;
  }

  void set_product(const GroupedProduct& product) {
    set_rows(product.groups, product.gather);
    Argument b = check("b", product.b).dtype(call.a.dtype).rank(3, 3);
    call.b = matrix(b.shape({call.groups.count, call.a.columns, product.b.size(2)}), product.b);
    call.bias = matrix(check("bias", product.bias).dtype(call.a.dtype).shape({call.groups.count, call.b.columns}),
                       product.bias);
    call.workspace = check("workspace", product.workspace).workspace(grouped_workspace_bytes());
  }

  void set_glu(Epilogue epilogue, const GluOptions& options) {
    check.require_finite("alpha", options.alpha);
    check.require_finite("up_offset", options.up_offset);
    check.require(options.limit > 0, "limit is ", options.limit, ", expected a positive number");
    call.epilogue = epilogue;
    call.glu = options;
  }

  void run(const Execution& execution) const {
    if (checks_values(device_)) require_valid_bounds(execution);
    kGroupedMm.run(&GemmKernels::multiply, call, device_, execution);
  }

  Arguments check;
  GemmCall call;

 private:
  static void require_indexable(const Argument& argument, const TensorView& tensor) {
    for (const Index size : tensor.shape()) {
      if (size <= kMaxExtent) continue;
      argument.reject(ErrorKind::kValue, "has shape ", format_shape(tensor.shape()), ", expected no extent over ",
                      kMaxExtent);
    }
  }

  void require_valid_bounds(const Execution& execution) const {
    GroupTable table = call.groups;
    const HostValues bounds(table.bounds, table.count, device_, execution.stream);
    table.bounds = bounds.vector();
    for (int group = 0; group < table.count; ++group) {
      check.require(table.valid(group), table.capacity >= 0 ? "counts[" : "ends[", group, "] is ",
                    table.bound(group), ", expected ", table.lowest_bound(group), " to ", table.highest_bound());
    }
  }

  Device device_;
};

TensorView with_last_axes_swapped(const TensorView& tensor) {
  std::vector<Index> shape;
  std::vector<Index> strides;
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    const int source = axis < tensor.rank() - 2 ? axis : (2 * tensor.rank()) - 3 - axis;
    shape.push_back(tensor.size(source));
    strides.push_back(tensor.stride(source));
  }
  return {tensor.data(), tensor.dtype(), tensor.device(), shape, strides};
}

}  // namespace

// A tile counter, then a tensor map for each discrete output, on a 128-byte boundary.
std::int64_t grouped_workspace_bytes(std::int64_t discrete_outputs) { return 256 + (128 * discrete_outputs); }

void grouped_mm(const GroupedProduct& product, const TensorView& out, const Execution& execution) {
  CallBuilder builder("grouped_mm", product.a);
  builder.set_product(product);
  GemmCall& call = builder.call;
  call.out = builder.tall_output("out", out, call.a.dtype, call.b.columns);
  builder.run(execution);
}

void grouped_mm_scatter(const GroupedProduct& product, const GroupedScatter& tensors, const Execution& execution) {
  CallBuilder builder("grouped_mm_scatter", product.a);
  builder.set_product(product);
  GemmCall& call = builder.call;
  call.epilogue = Epilogue::kScatter;
  call.targets = builder.per_row("targets", tensors.targets, DType::kInt32);
  call.row_scale = builder.per_row("row_scale", tensors.row_scale, DType::kFloat32);
  Argument out = builder.check("out", tensors.out).dtype({call.a.dtype, DType::kFloat32}).rank(2, 2);
  call.out = CallBuilder::matrix(out.shape({tensors.out.size(0), call.b.columns}).output(), tensors.out);
  builder.run(execution);
}

void grouped_mm_glu(const GroupedProduct& product, const GroupedGlu& tensors, const GluOptions& options,
                    const Execution& execution) {
  CallBuilder builder("grouped_mm_glu", product.a);
  builder.set_product(product);
  builder.set_glu(Epilogue::kGlu, options);
  GemmCall& call = builder.call;
  builder.check.require(call.b.columns % 2 == 0, "b has ", call.b.columns, " columns, expected an even number");
  call.out = builder.tall_output("y", tensors.y, call.a.dtype, call.b.columns / 2);
  call.preactivation = builder.tall_output("preactivation", tensors.preactivation, call.a.dtype, call.b.columns);
  builder.run(execution);
}

void grouped_mm_glu_backward(const GroupedProduct& product, const GroupedGluBackward& tensors,
                             const GluOptions& options, const Execution& execution) {
  CallBuilder builder("grouped_mm_glu_backward", product.a);
  builder.set_product(product);
  builder.set_glu(Epilogue::kGluBackward, options);
  GemmCall& call = builder.call;
  const DType dtype = call.a.dtype;
  const Index width = call.b.columns;
  call.preactivation = CallBuilder::matrix(
      builder.check("preactivation", tensors.preactivation).dtype(dtype).shape({call.groups.rows, 2 * width}),
      tensors.preactivation);
  call.row_scale = builder.per_row("row_scale", tensors.row_scale, DType::kFloat32);
  call.grad_preactivation = builder.tall_output("grad_preactivation", tensors.grad_preactivation, dtype, 2 * width);
  call.out = builder.tall_output("scaled_y", tensors.scaled_y, dtype, width);
  call.row_dots =
      builder.tall_output("row_dots", tensors.row_dots, DType::kFloat32, ceil_div(width, kRowDotColumns));
  builder.run(execution);
}

void grouped_weight_gradient(const GroupedWeightGradient& tensors, bool accumulate, const Execution& execution) {
  CallBuilder builder("grouped_weight_gradient", tensors.a);
  builder.set_rows(tensors.groups, tensors.gather);
  const Arguments& check = builder.check;
  GemmCall& call = builder.call;
  call.sums_rows = true;
  call.epilogue = accumulate ? Epilogue::kAccumulate : Epilogue::kStore;
  Argument b = check("b", tensors.b).dtype(call.a.dtype).rank(2, 2);
  call.b = CallBuilder::matrix(b.shape({call.groups.rows, tensors.b.size(1)}), tensors.b);

  const Index groups = call.groups.count;
  Argument out = check("out", tensors.out).dtype({accumulate ? DType::kFloat32 : call.a.dtype, DType::kFloat32});
  if (tensors.out_pointers) {
    out.shape({call.a.columns, call.b.columns});
  } else {
    out.shape({groups, call.a.columns, call.b.columns});
  }
  call.out = CallBuilder::matrix(out, tensors.out);
  const TensorView row_major = call.out.column_major() ? with_last_axes_swapped(tensors.out) : tensors.out;
  check("out", row_major).output();
  call.out_pointers = check("out_pointers", tensors.out_pointers).dtype(DType::kInt64).shape({groups}).vector();
  call.workspace =
      check("workspace", tensors.workspace).workspace(grouped_workspace_bytes(tensors.out_pointers ? groups : 0));
  builder.run(execution);
}

}  // namespace warpsmith
