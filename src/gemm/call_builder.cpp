#include "gemm/call_builder.hpp"

#include "activation/glu_checks.hpp"
#include "core/host_values.hpp"

namespace warpsmith {
namespace {

constexpr Index kMaxExtent = Index{1} << 30U;
constexpr Index kMaxRank = Index{1} << 20U;  // With the longest K, the K loop still counts in an int.

void require_indexable(const Argument& argument, const TensorView& tensor) {
  for (const Index size : tensor.shape()) {
    if (size <= kMaxExtent) continue;
    argument.reject(ErrorKind::kValue, "has shape ", format_shape(tensor.shape()), ", expected no extent over ",
                    kMaxExtent);
  }
}

}  // namespace

Matrices CallBuilder::matrix(const Argument& argument, const OptionalTensor& tensor) {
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

Matrices CallBuilder::sized(std::string_view name, Index rows, Index columns) const {
  check.require(rows <= kMaxExtent && columns <= kMaxExtent, name, " has shape [", rows, ", ", columns,
                "], expected no extent over ", kMaxExtent);
  return {.rows = static_cast<int>(rows), .columns = static_cast<int>(columns)};
}

void CallBuilder::set_rows(const std::optional<Groups>& groups, const OptionalTensor& gather) {
  Argument index = check("gather", gather).dtype(DType::kInt32).rank(1, 1);
  if (gather) require_indexable(index, *gather);
  call.gather = index.vector();
  GroupTable& table = call.groups;
  table = {.count = 1, .rows = gather ? static_cast<int>(gather->size(0)) : call.a.rows};
  if (!groups) return;
  Argument bounds = check(groups->masked ? "counts" : "ends", groups->bounds).dtype(DType::kInt32).rank(1, 1);
  require_indexable(bounds, groups->bounds);
  check.require(groups->alignment >= 1 && groups->alignment <= kMaxExtent, "alignment is ", groups->alignment,
                ", expected 1 to ", kMaxExtent);
  table.bounds = bounds.vector();
  table.count = static_cast<int>(groups->bounds.size(0));
  table.alignment = static_cast<int>(groups->alignment);
  if (!groups->masked || table.count == 0) return;
  check.require(groups->alignment == 1, "alignment is ", groups->alignment, ", expected 1 with counts");
  check.require(table.rows % table.count == 0, "a has ", table.rows, " rows, expected a multiple of the ",
                table.count, " counts");
  table.capacity = table.rows / table.count;
}

void CallBuilder::set_steps(const Product& product, DType tail_dtype) {
  const Index rows = call.groups.rows;
  const Index columns = call.b.columns;
  Argument bias = check("bias", product.bias).dtype(dtype_);
  if (product.bias && product.bias->rank() == 1 && call.groups.count == 1) {
    const Vector row = bias.shape({columns}).vector();
    call.bias = {row.data, 1, call.b.columns, 0, product.bias->stride(0), 0, dtype_};
  } else {
    call.bias = matrix(bias.shape({call.groups.count, columns}), product.bias);
  }
  call.alpha.a.by_group = per_group("alpha", product.alpha, DType::kFloat32);
  call.residual =
      matrix(check("residual", product.residual).dtype(dtype_).shape({rows, columns}), product.residual);
  if (product.tail) {
    const auto& [s, t] = *product.tail;
    Argument left = check("the tail's s", s).dtype(tail_dtype).rank(2, 2);
    call.tail_a = matrix(left.shape({rows, s.size(1)}), s);
    check.require_between("the tail's rank", s.size(1), 0, kMaxRank);
    Argument right = check("the tail's t", t).dtype(tail_dtype);
    const bool stacked = product.groups || t.rank() == 3;
    call.tail_b = matrix(
        stacked ? right.shape({call.groups.count, s.size(1), columns}) : right.shape({s.size(1), columns}), t);
  }
  workspace_bytes = product.workspace ? product.workspace->numel() : 0;
  call.workspace = check("workspace", product.workspace).workspace(workspace_bytes);
}

MatmulOutcome CallBuilder::refuse(const MatmulOptions& options, std::string_view reason) const {
  check.require(options.unless_slower, reason);
  return {MatmulOutcome::Status::kSlower};
}

Vector CallBuilder::per_group(std::string_view name, const OptionalTensor& tensor, DType dtype) const {
  return check(name, tensor).dtype(dtype).shape({call.groups.count}).vector();
}

void CallBuilder::set_output(const Output& output) {
  std::visit([this](const auto& kind) { set(kind); }, output);
}

void CallBuilder::set(const output::Store& output) {
  call.out = tall_output("out", output.out, dtype_, call.b.columns);
  if (!call.residual || call.residual.data != call.out.data) return;
  check.require((call.out.rows == 1 || call.residual.row_stride == call.out.row_stride) &&
                    (call.out.columns == 1 || call.residual.column_stride == 1),
                "residual starts where out does with other strides, expected it to be out or apart from it");
  call.epilogue = Epilogue::kAccumulate;
  call.residual = {};
}

void CallBuilder::set(const output::Scatter& output) {
  call.epilogue = Epilogue::kScatter;
  call.targets = per_row("targets", output.targets, DType::kInt32);
  call.row_scale = per_row("row_scale", output.row_scale, DType::kFloat32);
  Argument out = check("out", output.out).dtype({dtype_, DType::kFloat32}).rank(2, 2);
  call.out = matrix(out.shape({output.out.size(0), call.b.columns}).output(), output.out);
}

void CallBuilder::set(const output::Glu& output) {
  set_activation(Epilogue::kGlu, output.options);
  call.out = tall_output("y", output.y, dtype_, call.b.columns / 2);
  call.preactivation = tall_output("preactivation", output.preactivation, dtype_, call.b.columns);
}

void CallBuilder::set(const output::GluCast& output) {
  set_activation(Epilogue::kGlu, output.options);
  call.out = {.rows = call.groups.rows, .columns = call.b.columns / 2, .dtype = dtype_};
}

void CallBuilder::set(const output::GluBackward& output) {
  set_activation(Epilogue::kGluBackward, output.options);
  const Index width = call.b.columns;
  call.preactivation =
      matrix(check("preactivation", output.preactivation).dtype(dtype_).shape({call.groups.rows, 2 * width}),
             output.preactivation);
  call.row_scale = per_row("row_scale", output.row_scale, DType::kFloat32);
  call.grad_preactivation = tall_output("grad_preactivation", output.grad_preactivation, dtype_, 2 * width);
  call.out = tall_output("scaled_y", output.scaled_y, dtype_, width);
  call.row_dots = tall_output("row_dots", output.row_dots, DType::kFloat32, ceil_div(width, kRowDotColumns));
}

void CallBuilder::set(const output::Exponentials& output) {
  set_exponentials(output.target, output.runs, output.picked);
  check.require_between("first_class", output.first_class, 0);
  call.first_class = output.first_class;
  call.out = tall_output("powers", output.powers, dtype_, call.b.columns);
}

void CallBuilder::set(const output::ExponentialsCast& output) {
  set_exponentials(output.target, output.runs, output.picked);
  call.out = {.rows = call.groups.rows, .columns = call.b.columns, .dtype = dtype_};
}

void CallBuilder::set_exponentials(const TensorView& target, const TensorView& runs, const TensorView& picked) {
  check.require(!call.groups.bounds && !call.gather && !call.bias && !call.alpha && !call.residual,
                "the product has groups, a gather, a bias, an alpha or a residual, expected none of them");
  call.epilogue = Epilogue::kExponentials;
  const Index rows = call.groups.rows;
  call.targets = check("target", target).dtype({DType::kInt64, DType::kInt32}).shape({rows}).vector();
  call.picked = check("picked", picked).dtype(DType::kFloat32).shape({rows}).output().vector();
  check("runs", runs).dtype(DType::kFloat32).shape({rows, ceil_div(call.b.columns, kRowDotColumns), 2}).output();
  call.shifts = {.data = runs.data(), .row_stride = runs.stride(0), .column_stride = runs.stride(1)};
  call.row_dots = call.shifts;
  if (call.shifts) call.row_dots.data = static_cast<float*>(runs.data()) + 1;
}

void CallBuilder::set_weight_gradient(const TensorView& out, const OptionalTensor& out_pointers, bool accumulate) {
  call.sums_rows = true;
  call.epilogue = accumulate ? Epilogue::kAccumulate : Epilogue::kStore;
  Argument argument = check("out", out).dtype({dtype_, DType::kFloat32});
  if (out_pointers) {
    argument.shape({call.a.columns, call.b.columns});
  } else {
    argument.shape({call.groups.count, call.a.columns, call.b.columns});
  }
  call.out = matrix(argument, out);
  const TensorView row_major = call.out.column_major() ? with_last_axes_swapped(out) : out;
  check("out", row_major).output();
  call.out_pointers = per_group("out_pointers", out_pointers, DType::kInt64);
}

void CallBuilder::require_valid_bounds(const Execution& execution) const {
  GroupTable table = call.groups;
  if (!table.bounds || !checks_values(device_)) return;
  const HostValues bounds(table.bounds, table.count, device_, execution.stream);
  table.bounds = bounds.vector();
  for (int group = 0; group < table.count; ++group) {
    if (table.valid(group)) continue;
    check.require(false, table.capacity >= 0 ? "counts[" : "ends[", group, "] is ", table.bound(group),
                  ", expected ", table.granule > 1 ? concat("a multiple of ", table.granule, " from ") : "",
                  table.lowest_bound(group), " to ", table.highest_bound());
  }
}

Matrices CallBuilder::tall_output(std::string_view name, const OptionalTensor& tensor, DType dtype,
                                  Index columns) const {
  return matrix(check(name, tensor).dtype(dtype).shape({call.groups.rows, columns}).output(), tensor);
}

Vector CallBuilder::per_row(std::string_view name, const OptionalTensor& tensor, DType dtype) const {
  return check(name, tensor).dtype(dtype).shape({call.groups.rows}).vector();
}

void CallBuilder::set_activation(Epilogue epilogue, const GluOptions& options) {
  check_glu_options(check, options);
  check.require(epilogue != Epilogue::kGlu || call.b.columns % 2 == 0, "b has ", call.b.columns,
                " columns, expected an even number");
  call.epilogue = epilogue;
  call.glu = options;
}

}  // namespace warpsmith
