#include "core/base.hpp"
#include "ffi/export.hpp"

namespace warpsmith::ffi {
namespace {

void map(const TensorView& ids, const TensorView& pos_to_expert, const TensorView& pos_to_token,
         const TensorView& pos_to_token_topk, const TensorView& token_topk_to_pos, const TensorView& expert_start,
         const TensorView& expert_end, const TensorView& num_tokens_per_expert, const OptionalTensor& workspace,
         Index alignment, std::string_view backend) {
  expert_mapping(ids,
                 {pos_to_expert, pos_to_token, pos_to_token_topk, token_topk_to_pos, expert_start, expert_end,
                  num_tokens_per_expert},
                 workspace, alignment, execution_on(ids, backend));
}

void count(const TensorView& ids, const TensorView& counts, const OptionalTensor& workspace,
           std::string_view backend) {
  group_count(ids, counts, workspace, execution_on(ids, backend));
}

void fractions(const TensorView& ids, const TensorView& out, const OptionalTensor& workspace, Index aux_topk,
               std::string_view backend) {
  aux_fi(ids, out, workspace, aux_topk, execution_on(ids, backend));
}

void expand_rows(const TensorView& x, const TensorView& token_topk_to_pos, const TensorView& pos_to_expert,
                 const TensorView& y, std::string_view backend) {
  expand({x, token_topk_to_pos, pos_to_expert, y}, execution_on(x, backend));
}

void reduce_rows(const TensorView& y, const TensorView& x, const TensorView& token_topk_to_pos,
                 const OptionalTensor& weights, const OptionalTensor& row_scales, const OptionalTensor& scale,
                 std::string_view backend) {
  reduce_forward({x, token_topk_to_pos, weights, row_scales, scale}, y, execution_on(x, backend));
}

void reduce_gradients(const TensorView& grad_y, const TensorView& uses, const OptionalTensor& grad_x,
                      const OptionalTensor& grad_weights, const TensorView& x, const TensorView& token_topk_to_pos,
                      const OptionalTensor& weights, const OptionalTensor& row_scales, const OptionalTensor& scale,
                      std::string_view backend) {
  reduce_backward({x, token_topk_to_pos, weights, row_scales, scale}, {grad_y, uses, grad_x, grad_weights},
                  execution_on(x, backend));
}

}  // namespace

WS_EXPORT(counting_workspace_bytes, counting_workspace_bytes)
WS_EXPORT(expert_mapping, map)
WS_EXPORT(group_count, count)
WS_EXPORT(aux_fi, fractions)
WS_EXPORT(expand, expand_rows)
WS_EXPORT(reduce_forward, reduce_rows)
WS_EXPORT(reduce_backward, reduce_gradients)

}  // namespace warpsmith::ffi
