#include "rope/rope.hpp"

#include "core/checks.hpp"
#include "core/registry.hpp"

namespace warpsmith {
namespace {

const Op<RopeKernels> kRope("rope", {{&kCpuBackend, &kRopeCpu}, WS_IF_CUDA({&kCudaBackend, &kRopeCuda})});

HeadTensor heads_of(const TensorView& x) {
  return {x.data(), used_stride(x, 0), used_stride(x, 1), used_stride(x, 2), used_stride(x, 3), x.dtype()};
}

HeadTensor table_of(const TensorView& x) {
  return {x.data(), x.rank() == 3 ? used_stride(x, 0) : 0, 0, used_stride(x, -2), used_stride(x, -1), x.dtype()};
}

}  // namespace

void rope(const Rope& tensors, const RopeOptions& options, const Execution& execution) {
  const auto& [q, k, cos, sin, q_out, k_out] = tensors;
  const Arguments check(kRope.name(), q.device());
  check("q", q).floating().rank(4, 4);
  const Index batches = q.size(0);
  const Index tokens = q.size(2);
  const Index head_width = q.size(3);
  check("k", k).floating().rank(4, 4);
  check("k", k).shape({batches, k.size(1), tokens, head_width});
  check("cos", cos).floating().rank(2, 3);
  if ((cos.rank() == 3 && cos.size(0) != 1 && cos.size(0) != batches) || cos.size(-2) != tokens ||
      cos.size(-1) > head_width) {
    check("cos", cos)
        .reject(ErrorKind::kValue, "has shape ", format_shape(cos.shape()), ", expected [", tokens,
                ", r] or [1 or ", batches, ", ", tokens, ", r] with r at most ", head_width);
  }
  check("sin", sin).like(cos);
  check("q_out", q_out).like(q).output();
  check("k_out", k_out).like(k).output();

  const RopeCall call{.q = {heads_of(q), heads_of(q_out), q.size(1)},
                      .k = {heads_of(k), heads_of(k_out), k.size(1)},
                      .cos = table_of(cos),
                      .sin = table_of(sin),
                      .batches = batches,
                      .tokens = tokens,
                      .head_width = head_width,
                      .pairs = cos.size(-1) / 2,
                      .direction = options.inverse ? -1.0F : 1.0F};
  kRope.run(&RopeKernels::rotate, call, q.device(), execution);
}

}  // namespace warpsmith
