#include "rope/rope.hpp"

#include <bit>

#include "core/checks.hpp"
#include "core/registry.hpp"
#include "rope/norm_rope.hpp"

namespace warpsmith {
namespace {

const Op<RopeKernels> kRope("rope", {{&kCpuBackend, &kRopeCpu}, WS_IF_CUDA({&kCudaBackend, &kRopeCuda})});
const Op<NormRopeKernels> kNormRope("rms_norm_rope",
                                    {{&kCpuBackend, &kNormRopeCpu}, WS_IF_CUDA({&kCudaBackend, &kNormRopeCuda})});

HeadTensor heads_of(const TensorView& x) {
  return {x.data(), used_stride(x, 0), used_stride(x, 1), used_stride(x, 2), used_stride(x, 3), x.dtype()};
}

HeadTensor table_of(const TensorView& x) {
  return {x.data(), x.rank() == 3 ? used_stride(x, 0) : 0, 0, used_stride(x, -2), used_stride(x, -1), x.dtype()};
}

/// A call with `q` and the tables.
RopeCall checked_rotation(const Arguments& check, std::string_view name, const TensorView& q, const TensorView& cos,
                          const TensorView& sin) {
  check(name, q).floating().rank(4, 4);
  const Index batches = q.size(0);
  const Index tokens = q.size(2);
  const Index head_width = q.size(3);
  check("cos", cos).floating().rank(2, 3);
  if ((cos.rank() == 3 && cos.size(0) != 1 && cos.size(0) != batches) || cos.size(-2) != tokens ||
      cos.size(-1) > head_width) {
    check("cos", cos)
        .reject(ErrorKind::kValue, "has shape ", format_shape(cos.shape()), ", expected [", tokens,
                ", r] or [1 or ", batches, ", ", tokens, ", r] with r at most ", head_width);
  }
  check("sin", sin).like(cos);
  return {.q = {heads_of(q), {}, q.size(1)},
          .cos = table_of(cos),
          .sin = table_of(sin),
          .batches = batches,
          .tokens = tokens,
          .head_width = head_width,
          .pairs = cos.size(-1) / 2};
}

NormRopeCall checked_heads(const Arguments& check, const NormedHeads& heads, const RmsNormOptions& options) {
  check.require_not_negative("eps", options.eps);
  check.require_finite("offset", options.offset);
  const RopeCall rotation = checked_rotation(check, "x", heads.x, heads.cos, heads.sin);
  for (const auto& [name, width] : {std::pair("x", rotation.head_width), {"cos", heads.cos.size(-1)}}) {
    const bool fits = width >= kNarrowestNormedHead && width <= kWidestNormedHead;
    check.require(fits && std::has_single_bit(static_cast<unsigned>(width)), name, " has width ", width,
                  ", expected a power of two from ", kNarrowestNormedHead, " to ", kWidestNormedHead);
  }
  check.require(heads.cos.numel() == 0 || (rotation.cos.column_stride == 1 && rotation.sin.column_stride == 1),
                "cos and sin have strides ", rotation.cos.column_stride, " and ", rotation.sin.column_stride,
                " on their last axes, expected 1");
  return {rotation, check("weight", heads.weight).floating().shape({rotation.head_width}).vector(), options};
}

}  // namespace

void rope(const Rope& tensors, const RopeOptions& options, const Execution& execution) {
  const auto& [q, k, cos, sin, q_out, k_out] = tensors;
  const Arguments check(kRope.name(), q.device());
  check("q", q).floating().rank(4, 4);
  check("k", k).floating().rank(4, 4);
  check("k", k).shape({q.size(0), k.size(1), q.size(2), q.size(3)});
  RopeCall call = checked_rotation(check, "q", q, cos, sin);
  check("q_out", q_out).like(q).output();
  check("k_out", k_out).like(k).output();
  call.q.out = heads_of(q_out);
  call.k = {heads_of(k), heads_of(k_out), k.size(1)};
  call.direction = options.inverse ? -1.0F : 1.0F;
  kRope.run(&RopeKernels::rotate, call, q.device(), execution);
}

void rms_norm_rope_forward(const NormedHeads& heads, const TensorView& y, const RmsNormOptions& options,
                           const Execution& execution) {
  const Arguments check(kNormRope.name(), heads.x.device());
  NormRopeCall call = checked_heads(check, heads, options);
  check("y", y).like(heads.x).output();
  call.rope.q.out = heads_of(y);
  kNormRope.run(&NormRopeKernels::forward, call, y.device(), execution);
}

void rms_norm_rope_backward(const NormedHeads& heads, const NormedHeadsGradients& gradients,
                            const RmsNormOptions& options, const Execution& execution) {
  const Arguments check(kNormRope.name(), heads.x.device());
  NormRopeCall call = checked_heads(check, heads, options);
  check("grad_y", gradients.grad_y).like(heads.x);
  check("grad_x", gradients.grad_x).like(heads.x).output();
  call.grad_y = heads_of(gradients.grad_y);
  call.rope.q.out = heads_of(gradients.grad_x);
  call.rope.direction = -1.0F;
  call.grad_weight = check("grad_weight", gradients.grad_weight).like(heads.weight).output().vector();
  call.partial_sums =
      static_cast<float*>(check("workspace", gradients.workspace).workspace(kRmsNormRopeWorkspaceBytes));
  kNormRope.run(&NormRopeKernels::backward, call, heads.x.device(), execution);
}

}  // namespace warpsmith
