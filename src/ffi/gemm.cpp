// matmul has an entry for each kind of output. Each returns 0 when it is done, -1 if `unless_slower` stopped it, or
// else the bytes of workspace that it needs.

#include "ffi/records.hpp"
#include "gemm/call_builder.hpp"

namespace warpsmith::ffi {
namespace {

struct Rows {
  OptionalTensor bounds;
  Index alignment;
  bool masked;

  [[nodiscard]] std::optional<Groups> groups() const {
    if (!bounds) return std::nullopt;
    return Groups{*bounds, alignment, masked};
  }
};

/// Parts if `b` has no format, and otherwise a Stack.
struct Weights {
  Prefixed<Operand> b;
  OptionalTensor second;
  OptionalTensor third;
  OptionalTensor fourth;
  bool transposed;
  std::optional<Index> matrix_rows;
  Index first_column;
  std::optional<Index> most_columns;
};

struct Call {
  Prefixed<Operand> a;
  Weights weights;
  Rows rows;
  OptionalTensor gather;
  OptionalTensor bias;
  OptionalTensor alpha;
  OptionalTensor s;
  OptionalTensor t;
  OptionalTensor residual;
  bool unless_slower;
  std::string_view backend;
  OptionalTensor workspace;

  [[nodiscard]] Index run(const Output& output) const {
    const auto& [b, second, third, fourth, transposed, matrix_rows, first_column, most_columns] = weights;
    std::array<TensorView, Parts::kMost> parts{b.data};
    std::size_t count = 1;
    for (const OptionalTensor* part : {&second, &third, &fourth}) {
      if (*part) parts.at(count++) = **part;
    }
    Product product{a.values(),
                    Parts{std::span(parts).first(count), transposed},
                    rows.groups(),
                    gather,
                    bias,
                    alpha,
                    {},
                    residual,
                    workspace};
    if (b.format)
      product.b = Stack{std::get<Quantized>(b.values()), transposed, matrix_rows, first_column, most_columns};
    if (s) product.tail = {*s, required("matmul: tail_t", t)};
    const auto [status, bytes] = matmul(product, output, {unless_slower}, execution_on(b.data, backend));
    if (status == MatmulOutcome::Status::kSlower) return -1;
    return status == MatmulOutcome::Status::kDone ? 0 : bytes;
  }
};

int row_dot_columns() { return kRowDotColumns; }

}  // namespace

WS_RECORD(Rows, bounds, alignment, masked)
WS_RECORD(Groups, bounds, alignment, masked)
WS_RECORD(Weights, b, b_second, b_third, b_fourth, transposes_b, matrix_rows, first_column, most_columns)
WS_RECORD(Call, a, weights, rows, gather, bias, alpha, tail_s, tail_t, residual, unless_slower, backend, workspace)
WS_RECORD(output::Scatter, targets, row_scale, out)
WS_RECORD(output::Glu, y, preactivation, options)
WS_RECORD(output::GluBackward, preactivation, row_scale, grad_preactivation, scaled_y, row_dots, options)

WS_ENTRY_RETURNING(Index, matmul, const TensorView& out, const Call& call) { return call.run(output::Store{out}); }

WS_ENTRY_RETURNING(Index, matmul_scatter, const output::Scatter& output, const Call& call) {
  return call.run(output);
}

WS_ENTRY_RETURNING(Index, matmul_glu, const output::Glu& output, const Call& call) { return call.run(output); }

WS_ENTRY_RETURNING(Index, matmul_glu_backward, const output::GluBackward& output, const Call& call) {
  return call.run(output);
}

WS_ENTRY_RETURNING(Index, matmul_glu_quantize, const Prefixed<Quantized>& y, const Prefixed<Cast>& kept,
                   const GluOptions& options, const Call& call) {
  return call.run(output::GluCast{y, kept.of_shape(y.rows, 2 * y.columns), options});
}

WS_ENTRY_RETURNING(Index, matmul_exponentials_quantize, const TensorView& target, const Prefixed<Quantized>& powers,
                   const TensorView& runs, const TensorView& picked, const Call& call) {
  return call.run(output::ExponentialsCast{target, powers, runs, picked});
}

WS_ENTRY(head_exponentials, const TensorView& hidden, const TensorView& head, const TensorView& target,
         Index first_class, const TensorView& powers, const TensorView& runs, const TensorView& picked,
         const TensorView& workspace, std::string_view backend) {
  head_exponentials({hidden, head, target, first_class, powers, runs, picked, workspace},
                    execution_on(hidden, backend));
}

WS_ENTRY(grouped_weight_gradient, const TensorView& a, const TensorView& b, const Groups& groups,
         const OptionalTensor& gather, const TensorView& out, const OptionalTensor& out_pointers, bool accumulate,
         const TensorView& workspace, std::string_view backend) {
  grouped_weight_gradient({a, b, groups, gather, out, out_pointers, workspace}, accumulate,
                          execution_on(a, backend));
}

WS_ENTRY_RETURNING(Index, scaled_weight_gradient, const TensorView& out, const OptionalTensor& out_pointers,
                   bool accumulate, const Prefixed<Quantized>& a, const Prefixed<Quantized>& b, const Rows& rows,
                   const OptionalTensor& a_scale, const OptionalTensor& b_scale, bool scales_by_group,
                   std::string_view backend, const OptionalTensor& workspace) {
  ScaledWeightGradient tensors{a, b, rows.groups(), a_scale, b_scale, scales_by_group, out, out_pointers};
  const Execution execution = execution_on(out, backend);
  const Index bytes = scaled_weight_gradient(tensors, accumulate, execution);
  if (!workspace || workspace->numel() < bytes) return bytes;
  tensors.workspace = workspace;
  scaled_weight_gradient(tensors, accumulate, execution);
  return 0;
}

WS_EXPORT(grouped_workspace_bytes, grouped_workspace_bytes)
WS_EXPORT(suits_hopper, suits_hopper)
WS_EXPORT(row_dot_columns, row_dot_columns)

}  // namespace warpsmith::ffi
