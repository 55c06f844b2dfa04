// The ops that work out the coefficients: project, split and Sinkhorn, and the pre step that fuses them.

#include "mhc/call.hpp"

namespace warpsmith {
namespace {

using mhc::Call;
using mhc::Coefficients;
using mhc::CoefficientsBackward;
using mhc::Workspace;

const auto kProject = mhc::make_op("mhc_project");
const auto kSplit = mhc::make_op("mhc_split");
const auto kSinkhorn = mhc::make_op("mhc_sinkhorn");
const auto kPre = mhc::make_op("mhc_pre");

/// The checked inputs of a projection, whose sizes become the call's.
struct Projection {
  StreamRows residual;
  mhc::Weigh weigh;
  Coefficients coefficients;
  Workspace workspace;

  Projection(Call& call, const MhcProjection& tensors, const MhcOptions& options, bool backward, bool fused) {
    call.size_from("residual", tensors.residual);
    const auto [tokens, streams, width, unset] = call.shape;
    call.check.require(tokens <= mhc::kMaxProjected && streams * width <= mhc::kMaxProjected, "residual has shape ",
                       format_shape(tensors.residual.shape()), ", expected at most ", mhc::kMaxProjected,
                       " tokens, and as many values in each");
    call.check("fn", tensors.fn).rank(2, 2);
    const Index mixes = tensors.fn.size(0);
    const int all = streams * (streams + 2);
    call.check.require(mixes == all || mixes == streams, "fn has ", mixes, " rows, expected ", all, ", or ",
                       streams, " for a head");
    call.shape.mixes = static_cast<int>(mixes);
    residual = call.input("residual", tensors.residual, {tokens, streams, width});
    weigh = {call.shape, call.input("fn", tensors.fn, {mixes, streams * width}),
             call.input("norm_weight", tensors.norm_weight, {streams * width})};
    coefficients = {.shape = call.shape,
                    .options = call.checked(options),
                    .rstd = call.fp32_output("rstd", tensors.rstd, {tokens}),
                    .mixes = call.fp32_output("mixes", tensors.mixes, {tokens, mixes})};
    workspace = call.workspace(tensors.workspace, fused && mixes == all ? options.repeat : 0, backward);
    weigh.weights = workspace.weights;
    coefficients.sums = workspace.sums;
    coefficients.slabs = workspace.slabs;
  }

  [[nodiscard]] mhc::Steps forward() const {
    return {weigh, mhc::Project{weigh.shape, residual, workspace.weights, workspace.sums, workspace.slabs},
            coefficients};
  }

  /// Adds the steps that follow the factors. `step` has the residual's other gradients, if there are any.
  void add_backward(mhc::Steps& steps, const Call& call, mhc::ProjectBackward step,
                    const MhcProjectionGradients& gradients) const {
    const auto [tokens, streams, width, mixes] = call.shape;
    const mhc::WeighBackward unweigh{weigh, workspace.grad_weights, workspace.parts,
                                     call.output("grad_fn", gradients.fn, {mixes, streams * width}),
                                     call.output("grad_norm_weight", gradients.norm_weight, {streams * width})};
    const bool trains = unweigh.grad_fn || unweigh.grad_norm_weight;
    step.shape = call.shape;
    step.residual = residual;
    step.grad_residual = call.output("grad_residual", gradients.residual, {tokens, streams, width});
    step.weights = workspace.weights;
    step.factors = workspace.factors;
    step.grad_weights = trains ? workspace.grad_weights : nullptr;
    step.parts = workspace.parts;
    steps.insert(steps.end(), {weigh, step});
    if (trains) steps.emplace_back(unweigh);
  }
};

void add_affine(Coefficients& step, const Call& call, const MhcAffine& affine) {
  step.scale = call.input("scale", affine.scale, {call.shape.scales()});
  step.base = call.input("base", affine.base, {call.shape.mixes});
}

/// A split without a projection. The length of the scale tells a head's mixes from a layer's.
Coefficients lone_split(Call& call, const TensorView& mixes, const MhcAffine& affine, const MhcOptions& options) {
  call.check("mixes", mixes).rank(2, 2);
  const Index count = mixes.size(1);
  Index streams = count;
  if (affine.scale.numel() != 1) {
    for (streams = 1; streams * (streams + 2) < count;) ++streams;
    call.check.require(streams * (streams + 2) == count, "mixes has ", count,
                       " columns, expected streams * (streams + 2)");
  }
  call.set_streams("mixes", streams);
  call.shape.tokens = mixes.size(0);
  call.shape.mixes = static_cast<int>(count);
  Coefficients step{.shape = call.shape,
                    .options = call.checked(options),
                    .mixes = call.input("mixes", mixes, {mixes.size(0), count})};
  add_affine(step, call, affine);
  return step;
}

void add_outputs(Coefficients& step, const Call& call, const MhcCoefficients& outputs) {
  const auto [tokens, streams, width, mixes] = call.shape;
  const bool is_head = mixes == streams;
  call.check.require(outputs.pre && outputs.post.has_value() != is_head && outputs.comb.has_value() != is_head,
                     "the outputs do not fit ", mixes, " mixes, expected ",
                     is_head ? "pre alone" : "pre, post and comb");
  step.pre = call.fp32_output("pre", outputs.pre, {tokens, streams});
  step.post = call.fp32_output("post", outputs.post, {tokens, streams});
  step.logits = call.fp32_output("comb", outputs.comb, {tokens, streams, streams});
}

/// The upstream gradient of comb is left as that of the logits.
CoefficientsBackward split_backward(const Call& call, const Coefficients& forward, const MhcCoefficients& upstream,
                                    const Workspace& workspace) {
  const auto [tokens, streams, width, mixes] = call.shape;
  call.check.require(mixes != streams || !(upstream.post || upstream.comb),
                     "post or comb has a gradient, expected neither for a head");
  return {.forward = forward,
          .grad_logits = call.input("grad_comb", upstream.comb, {tokens, streams, streams}),
          .terms = workspace.terms,
          .grad_pre = call.input("grad_pre", upstream.pre, {tokens, streams}),
          .grad_post = call.input("grad_post", upstream.post, {tokens, streams})};
}

mhc::AffineBackward affine_backward(const Call& call, const MhcAffine& gradients, const Workspace& workspace) {
  return {call.shape, workspace.terms, call.output("grad_base", gradients.base, {call.shape.mixes}),
          call.output("grad_scale", gradients.scale, {call.shape.scales()})};
}

Coefficients lone_sinkhorn(Call& call, const TensorView& logits, const MhcOptions& options) {
  call.check("logits", logits).rank(3, 3);
  call.set_streams("logits", logits.size(1));
  call.shape.tokens = logits.size(0);
  return {.shape = call.shape,
          .options = call.checked(options),
          .logits = call.input("logits", logits, {logits.size(0), logits.size(1), logits.size(1)})};
}

}  // namespace

void mhc_project_forward(const MhcProjection& tensors, const MhcOptions& options, const Execution& execution) {
  Call call(kProject, tensors.residual);
  call.run(Projection(call, tensors, options, false, false).forward(), execution);
}

void mhc_project_backward(const MhcProjection& tensors, const TensorView& grad_mixes,
                          const MhcProjectionGradients& gradients, const Execution& execution) {
  Call call(kProject, tensors.residual);
  const Projection projection(call, tensors, {}, true, false);
  mhc::Steps steps{CoefficientsBackward{
      .forward = projection.coefficients,
      .grad_mixes = call.input("grad_mixes", grad_mixes, {call.shape.tokens, call.shape.mixes}),
      .factors = projection.workspace.factors}};
  projection.add_backward(steps, call, {}, gradients);
  call.run(steps, execution);
}

void mhc_split_forward(const TensorView& mixes, const MhcAffine& affine, const MhcCoefficients& outputs,
                       const MhcOptions& options, const Execution& execution) {
  Call call(kSplit, mixes);
  Coefficients step = lone_split(call, mixes, affine, options);
  add_outputs(step, call, outputs);
  call.run({step}, execution);
}

void mhc_split_backward(const TensorView& mixes, const MhcAffine& affine, const MhcCoefficients& upstream,
                        const TensorView& grad_mixes, const MhcAffine& gradients, const TensorView& workspace,
                        const MhcOptions& options, const Execution& execution) {
  Call call(kSplit, mixes);
  const Coefficients forward = lone_split(call, mixes, affine, options);
  const Workspace scratch = call.workspace(workspace, 0, true);
  CoefficientsBackward step = split_backward(call, forward, upstream, scratch);
  step.grad_mixes = call.output("grad_mixes", grad_mixes, {call.shape.tokens, call.shape.mixes});
  call.run({step, affine_backward(call, gradients, scratch)}, execution);
}

void mhc_sinkhorn_forward(const TensorView& logits, const TensorView& comb, const MhcOptions& options,
                          const Execution& execution) {
  Call call(kSinkhorn, logits);
  Coefficients step = lone_sinkhorn(call, logits, options);
  step.comb = call.fp32_output("comb", comb, {call.shape.tokens, call.shape.streams, call.shape.streams});
  call.run({step}, execution);
}

void mhc_sinkhorn_backward(const TensorView& logits, const TensorView& grad_comb, const TensorView& grad_logits,
                           const TensorView& workspace, const MhcOptions& options, const Execution& execution) {
  Call call(kSinkhorn, logits);
  CoefficientsBackward step{lone_sinkhorn(call, logits, options)};
  const auto [tokens, streams, width, mixes] = call.shape;
  step.divisors = call.workspace(workspace, options.repeat, true).divisors;
  step.grad_comb = call.input("grad_comb", grad_comb, {tokens, streams, streams});
  step.grad_logits = call.fp32_output("grad_logits", grad_logits, {tokens, streams, streams});
  call.run({step}, execution);
}

void mhc_pre_forward(const MhcProjection& projection, const MhcAffine& affine, const MhcCoefficients& outputs,
                     const TensorView& layer_input, const MhcOptions& options, const Execution& execution) {
  Call call(kPre, projection.residual);
  Projection checked(call, projection, options, false, true);
  Coefficients& coefficients = checked.coefficients;
  add_affine(coefficients, call, affine);
  add_outputs(coefficients, call, outputs);
  coefficients.comb = coefficients.logits;
  const mhc::Layer apply{coefficients.pre,
                         call.output("layer_input", layer_input, {call.shape.tokens, call.shape.width})};
  mhc::Steps steps = checked.forward();
  steps.emplace_back(mhc::Chain{call.shape, checked.residual, 1, true, {apply}});
  call.run(steps, execution);
}

void mhc_pre_backward(const MhcProjection& projection, const MhcAffine& affine, const TensorView& pre,
                      const MhcPreUpstream& upstream, const MhcProjectionGradients& gradients,
                      const MhcAffine& affine_gradients, const MhcOptions& options, const Execution& execution) {
  Call call(kPre, projection.residual);
  Projection checked(call, projection, options, true, true);
  const auto [tokens, streams, width, mixes] = call.shape;
  const Workspace& workspace = checked.workspace;
  add_affine(checked.coefficients, call, affine);
  call.check("pre", pre).dtype(DType::kFloat32);
  const mhc::ProjectBackward others{
      .pre = call.input("pre", pre, {tokens, streams}),
      .grad_layer_input = call.input("grad_layer_input", upstream.layer_input, {tokens, width}),
      .upstream = call.input("grad_residual_out", upstream.residual, {tokens, streams, width})};

  mhc::Steps steps;
  CoefficientsBackward step = split_backward(call, checked.coefficients, upstream.coefficients, workspace);
  step.grad_mixes = workspace.grad_mixes;
  step.factors = workspace.factors;
  if (step.grad_logits) {
    step.divisors = workspace.divisors;
    step.grad_comb = step.grad_logits;
    step.grad_logits = step.forward.logits = workspace.logits;
  }
  if (others.grad_layer_input) {
    step.grad_pre_from_apply = workspace.grad_pre;
    steps.emplace_back(
        mhc::PostBackward{call.shape, checked.residual, others.grad_layer_input, workspace.grad_pre});
  }
  steps.insert(steps.end(), {step, affine_backward(call, affine_gradients, workspace)});
  checked.add_backward(steps, call, others, gradients);
  call.run(steps, execution);
}

}  // namespace warpsmith
