#include "attention/attention.hpp"

#include "attention/layout.hpp"
#include "attention/mask_checks.hpp"
#include "core/registry.hpp"

namespace warpsmith {
namespace attention {
namespace {

static_assert(kMaxHeadSize == kMaxAttentionHeadSize && sizeof(Counters) == kAttentionForwardWorkspaceBytes);

const Op<Kernels> kAttention("attention", {
                                              {&kCpuBackend, &kCpu},
#ifdef WARPSMITH_WITH_CUDA
                                              {&kCudaBackend, &kCuda},
#endif
#ifdef WARPSMITH_WITH_CUTLASS
                                              {&kSm90Backend, &kSm90},
#endif
                                          });

HeadTensor heads_of(const TensorView& x) {
  // A single batch, head or token is never stepped over, so any stride that TMA takes will do.
  constexpr Index kAligned = 8;
  return {.data = x.data(),
          .batch_stride = used_stride(x, 0, kAligned),
          .head_stride = used_stride(x, 2, kAligned),
          .token_stride = used_stride(x, 1, kAligned),
          .column_stride = used_stride(x, 3, 1),
          .dtype = x.dtype()};
}

Call checked_call(const Arguments& check, const Attention& tensors, const AttentionOptions& options) {
  const auto& [q, k, v, mask, sinks, out, lse] = tensors;
  check("q", q).floating().rank(4, 4);
  check("k", k).dtype(q.dtype()).rank(4, 4);
  check("v", v).dtype(q.dtype()).rank(4, 4);
  const Index batches = q.size(0);
  const Index queries = q.size(1);
  const Index heads = q.size(2);
  const Index keys = k.size(1);
  const Index kv_heads = k.size(2);
  check("k", k).shape({batches, keys, kv_heads, q.size(3)});
  check("v", v).shape({batches, keys, kv_heads, v.size(3)});
  check.require_between("q's head size", q.size(3), 1, kMaxHeadSize);
  check.require_between("v's head size", v.size(3), 1, kMaxHeadSize);
  check.require(kv_heads > 0 && heads > 0 && heads % kv_heads == 0, "q has ", heads, " heads and k has ", kv_heads,
                ", expected one or more of q's for each of k's");
  check.require(mask.batches == batches && mask.queries == queries && mask.keys == keys, "the mask is for ",
                mask.batches, " rows of ", mask.queries, " queries and ", mask.keys, " keys, expected ", batches,
                " of ", queries, " and ", keys);
  check.require_between("the count of tiles in all heads",
                        batches * ceil_div(greater(queries, keys), kTile) * heads, 0);
  check("out", out).dtype(q.dtype()).shape({batches, queries, heads, v.size(3)});
  const float scale = options.scale.value_or(1 / std::sqrt(static_cast<float>(q.size(3))));
  check.require_finite("scale", scale);
  const float softcap = options.softcap.value_or(0);
  check.require(!options.softcap || (std::isfinite(softcap) && softcap > 0), "softcap is ", softcap,
                ", expected a finite number above 0");
  return {.q = heads_of(q),
          .k = heads_of(k),
          .v = heads_of(v),
          .out = heads_of(out),
          .lse = check("lse", lse).dtype(DType::kFloat32).shape({batches, heads, queries}).contiguous<float>(),
          .sinks = check("sinks", sinks).floating().shape({heads}).vector(),
          .mask = checked_plan(check, mask),
          .heads = static_cast<int>(heads),
          .kv_heads = static_cast<int>(kv_heads),
          .group = static_cast<int>(heads / kv_heads),
          .qk_size = static_cast<int>(q.size(3)),
          .v_size = static_cast<int>(v.size(3)),
          .scale = scale,
          .softcap = softcap};
}

bool suits_tma(const HeadTensor& x) {
  const auto fits = [](Index stride) { return stride > 0 && stride % 8 == 0 && stride < Index{1} << 39U; };
  return x.data == nullptr || (reinterpret_cast<std::uintptr_t>(x.data) % 16 == 0 && x.column_stride == 1 &&
                               fits(x.batch_stride) && fits(x.head_stride) && fits(x.token_stride));
}

}  // namespace

bool suits_tma(const TensorView& heads) { return heads.rank() == 4 && suits_tma(heads_of(heads)); }

std::string hopper_objection(const Call& call) {
  if (call.q.dtype == DType::kFloat32) return "it takes bfloat16 and float16";
  if (call.qk_size % 8 != 0 || call.v_size % 8 != 0) return "it takes head sizes that are multiples of 8";
  if (call.scale <= 0) return "it takes positive scales";
  if (call.mask.batches == 0 || call.mask.queries == 0 || call.mask.keys == 0) return "there are no scores";
  for (const HeadTensor* x :
       {&call.q, &call.k, &call.v, &call.out, &call.grad_out, &call.grad_q, &call.grad_k, &call.grad_v}) {
    if (!suits_tma(*x)) return "it takes contiguous heads that start on 16 bytes";
  }
  return {};
}

}  // namespace attention

using namespace attention;

void attention_forward(const Attention& tensors, const TensorView& workspace, const AttentionOptions& options,
                       const Execution& execution) {
  const Arguments check(kAttention.name(), tensors.q.device());
  Call call = checked_call(check, tensors, options);
  check("out", tensors.out).output();
  call.counters = static_cast<Counters*>(check("workspace", workspace).workspace(sizeof(Counters)));
  kAttention.run(&Kernels::forward, call, tensors.q.device(), execution);
}

std::int64_t attention_backward_workspace_bytes(std::int64_t batches, std::int64_t queries, std::int64_t heads) {
  return Index{sizeof(Counters)} +
         (batches * heads * round_up(queries, kTile) / 2 * Index{sizeof(QueryStatistics)});
}

void attention_backward(const Attention& tensors, const AttentionGradients& gradients,
                        const AttentionOptions& options, const Execution& execution) {
  const Arguments check(kAttention.name(), tensors.q.device());
  Call call = checked_call(check, tensors, options);
  check("grad_out", gradients.grad_out).like(tensors.out);
  check("grad_q", gradients.grad_q).like(tensors.q).output();
  check("grad_k", gradients.grad_k).like(tensors.k).output();
  check("grad_v", gradients.grad_v).like(tensors.v).output();
  check.require(tensors.sinks || !gradients.grad_sinks,
                "grad_sinks came without sinks, expected both or sinks alone");
  call.grad_out = heads_of(gradients.grad_out);
  call.grad_q = heads_of(gradients.grad_q);
  call.grad_k = heads_of(gradients.grad_k);
  call.grad_v = heads_of(gradients.grad_v);
  call.grad_sinks = check("grad_sinks", gradients.grad_sinks).floating().shape({call.heads}).output().vector();
  const Index bytes = attention_backward_workspace_bytes(call.mask.batches, call.mask.queries, call.heads);
  call.counters = static_cast<Counters*>(check("workspace", gradients.workspace).workspace(bytes));
  call.statistics = reinterpret_cast<QueryStatistics*>(call.counters + 1);
  kAttention.run(&Kernels::backward, call, tensors.q.device(), execution);
}

bool attention_is_tuned(Device device, DType dtype, std::int64_t qk_head_size, std::int64_t v_head_size) {
  const bool has_kernel = (dtype == DType::kBFloat16 || dtype == DType::kFloat16) &&
                          lesser(qk_head_size, v_head_size) > 0 &&
                          greater(qk_head_size, v_head_size) <= kMaxHeadSize;
  if (!has_kernel || explain_backend(kAttention.name(), device).backend != kSm90Backend.name) return false;
  return hopper_objection({.q = {.dtype = dtype},
                           .mask = {.batches = 1, .queries = 1, .keys = 1},
                           .qk_size = static_cast<int>(qk_head_size),
                           .v_size = static_cast<int>(v_head_size)})
      .empty();
}

}  // namespace warpsmith
