#include "attention/layout.hpp"
#include "ffi/export.hpp"

namespace warpsmith::ffi {
namespace {

/// `extent` is an empty tensor of shape [B, queries, keys, 0].
AttentionMask mask_of(const TensorView& plan, const TensorView& extent) {
  if (extent.rank() != 4)
    throw Error(ErrorKind::kValue, "attention: mask is damaged, expected one from prepare_mask");
  return {plan, extent.size(0), extent.size(1), extent.size(2)};
}

/// For 16-bit heads on a GPU.
bool is_tuned(std::int64_t gpu, std::int64_t qk_head_size, std::int64_t v_head_size) {
  return attention_is_tuned({DeviceType::kCuda, static_cast<int>(gpu)}, DType::kBFloat16, qk_head_size,
                            v_head_size);
}

}  // namespace

WS_ENTRY(attention_key_bounds, const TensorView& bounds, std::int64_t queries, bool causal,
         std::optional<std::int64_t> window, std::optional<std::int64_t> chunk, const OptionalTensor& cu_seqlens,
         std::string_view backend) {
  attention_key_bounds(bounds, queries, {causal, window, chunk, cu_seqlens}, execution_on(bounds, backend));
}

WS_ENTRY(attention_mask, const TensorView& bounds, const TensorView& plan, const TensorView& extent,
         std::string_view backend) {
  prepare_attention_mask(bounds, mask_of(plan, extent), execution_on(bounds, backend));
}

WS_ENTRY(attention_forward, const TensorView& q, const TensorView& k, const TensorView& v, const TensorView& plan,
         const TensorView& extent, const OptionalTensor& sinks, const TensorView& out, const TensorView& lse,
         const TensorView& workspace, std::optional<double> scale, std::optional<double> softcap,
         std::string_view backend) {
  attention_forward({q, k, v, mask_of(plan, extent), sinks, out, lse}, workspace, {scale, softcap},
                    execution_on(q, backend));
}

WS_ENTRY(attention_backward, const TensorView& q, const TensorView& k, const TensorView& v, const TensorView& plan,
         const TensorView& extent, const OptionalTensor& sinks, const TensorView& out, const TensorView& lse,
         const TensorView& grad_out, const TensorView& grad_q, const TensorView& grad_k, const TensorView& grad_v,
         const OptionalTensor& grad_sinks, const TensorView& workspace, std::optional<double> scale,
         std::optional<double> softcap, std::string_view backend) {
  attention_backward({q, k, v, mask_of(plan, extent), sinks, out, lse},
                     {grad_out, grad_q, grad_k, grad_v, grad_sinks, workspace}, {scale, softcap},
                     execution_on(q, backend));
}

WS_EXPORT(attention_backward_workspace_bytes, attention_backward_workspace_bytes)
WS_EXPORT(attention_is_tuned, is_tuned)
WS_EXPORT(attention_mask_bytes, attention_mask_bytes)
WS_EXPORT(attention_suits_tma, attention::suits_tma)

}  // namespace warpsmith::ffi
