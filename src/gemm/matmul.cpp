// matmul, and the products with names of their own that are cases of it.

#include "gemm/call_builder.hpp"
#include "warpsmith/scaled_gemm.hpp"

namespace warpsmith {
namespace {

/// The name that errors begin with.
std::string_view name_of(const Output& output, bool scaled) {
  return std::visit(
      Overloaded{
          [=](const output::Store&) { return scaled ? "scaled_mm" : "grouped_mm"; },
          [=](const output::Scatter&) { return scaled ? "scaled_mm_scatter" : "grouped_mm_scatter"; },
          [=](const output::Glu&) { return scaled ? "scaled_mm_glu" : "grouped_mm_glu"; },
          [=](const output::GluCast&) { return "scaled_mm_glu_quantize"; },
          [=](const output::GluBackward&) { return scaled ? "scaled_mm_glu_backward" : "grouped_mm_glu_backward"; },
          [=](const output::Exponentials&) { return "head_exponentials"; },
          [=](const output::ExponentialsCast&) { return "head_exponentials_quantize"; }},
      output);
}

/// Without a workspace it only returns the size.
Index run(const Product& product, const Output& output, const Execution& execution) {
  const auto [status, bytes] = matmul(product, output, {}, execution);
  if (status == MatmulOutcome::Status::kNeedsWorkspace && product.workspace) {
    fail(ErrorKind::kValue, name_of(output, std::holds_alternative<Stack>(product.b)), ": workspace has ",
         product.workspace->numel(), " bytes, expected at least ", bytes);
  }
  return bytes;
}

Product general(const GroupedProduct& p) {
  return {.a = p.a,
          .b = Parts{{&p.b, 1}},
          .groups = p.groups,
          .gather = p.gather,
          .bias = p.bias,
          .workspace = p.workspace};
}

Product general(const ScaledProduct& p) {
  return {.a = p.a,
          .b = Stack{p.b, p.transposes_b, p.matrix_rows},
          .groups = p.groups,
          .gather = p.gather,
          .bias = p.bias,
          .alpha = p.alpha,
          .workspace = p.workspace};
}

output::GluBackward general(const GroupedGluBackward& t, const GluOptions& options) {
  return {t.preactivation, t.row_scale, t.grad_preactivation, t.scaled_y, t.row_dots, options};
}

}  // namespace

MatmulOutcome matmul(const Product& product, const Output& output, const MatmulOptions& options,
                     const Execution& execution) {
  const bool scaled = std::holds_alternative<Stack>(product.b);
  return (scaled ? multiply_quantized : multiply_floats)(name_of(output, scaled), product, output, options,
                                                         execution);
}

void grouped_mm(const GroupedProduct& product, const TensorView& out, const Execution& execution) {
  run(general(product), output::Store{out}, execution);
}

void grouped_mm_scatter(const GroupedProduct& product, const GroupedScatter& tensors, const Execution& execution) {
  run(general(product), tensors, execution);
}

void grouped_mm_glu(const GroupedProduct& product, const GroupedGlu& tensors, const GluOptions& options,
                    const Execution& execution) {
  run(general(product), output::Glu{tensors.y, tensors.preactivation, options}, execution);
}

void grouped_mm_glu_backward(const GroupedProduct& product, const GroupedGluBackward& tensors,
                             const GluOptions& options, const Execution& execution) {
  run(general(product), general(tensors, options), execution);
}

void head_exponentials(const HeadExponentials& tensors, const Execution& execution) {
  run({.a = tensors.hidden, .b = Parts{{&tensors.head, 1}, true}, .workspace = tensors.workspace},
      output::Exponentials{tensors.target, tensors.first_class, tensors.powers, tensors.runs, tensors.picked},
      execution);
}

std::int64_t scaled_mm(const ScaledProduct& product, const TensorView& out, const Execution& execution) {
  return run(general(product), output::Store{out}, execution);
}

std::int64_t scaled_mm_scatter(const ScaledProduct& product, const GroupedScatter& tensors,
                               const Execution& execution) {
  return run(general(product), tensors, execution);
}

std::int64_t scaled_mm_glu(const ScaledProduct& product, const GroupedGlu& tensors, const GluOptions& options,
                           const Execution& execution) {
  return run(general(product), output::Glu{tensors.y, tensors.preactivation, options}, execution);
}

std::int64_t scaled_mm_glu_quantize(const ScaledProduct& product, const QuantizedGlu& tensors,
                                    const GluOptions& options, const Execution& execution) {
  return run(general(product), output::GluCast{tensors.y, tensors.preactivation, options}, execution);
}

std::int64_t scaled_mm_glu_backward(const ScaledProduct& product, const GroupedGluBackward& tensors,
                                    const GluOptions& options, const Execution& execution) {
  return run(general(product), general(tensors, options), execution);
}

}  // namespace warpsmith
