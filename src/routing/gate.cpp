#include "routing/gate.hpp"

#include "core/registry.hpp"
#include "routing/arguments.hpp"

namespace warpsmith {
namespace {

const Op<GateKernels> kTopk("topk_gate", {{&kCpuBackend, &kGateCpu}, WS_IF_CUDA({&kCudaBackend, &kGateCuda})});
const Op<GateKernels> kGate("gate", {{&kCpuBackend, &kGateCpu}, WS_IF_CUDA({&kCudaBackend, &kGateCuda})});

TokenRows checked_rows(const Arguments& check, std::string_view name, const TensorView& tensor, Index k,
                       const OptionalTensor& workspace) {
  const Matrix logits = as_matrix(check(name, tensor).floating());
  check.require_between("the number of experts", logits.columns, 1, kMaxCount / 2);
  check.require_between("k", k, 1, logits.columns);
  const Index bytes = tensor.device().type == DeviceType::kCpu ? 0 : gate_workspace_bytes(logits.columns, k);
  return {logits,
          {static_cast<int>(logits.columns), static_cast<int>(k),
           static_cast<Key*>(check("workspace", workspace).workspace(bytes))}};
}

ExpertGroups checked_groups(const Arguments& check, Index experts, Index groups) {
  check.require(groups >= 1 && experts % groups == 0, "groups is ", groups, ", expected a divisor of the ", experts,
                " experts");
  return {static_cast<int>(groups), static_cast<int>(experts / groups)};
}

Weighting checked_weighting(const Arguments& check, const Weighting& weighting) {
  check.require_finite("scale", weighting.scale);
  return weighting;
}

TopkCall checked_topk(const Arguments& check, const TensorView& scores, const TensorView& ids,
                      const OptionalTensor& workspace) {
  const Matrix chosen = as_matrix(check("ids", ids).dtype(DType::kInt64).output());
  const TokenRows rows = checked_rows(check, "scores", scores, chosen.columns, workspace);
  check("ids", ids).shape({rows.logits.rows, chosen.columns});
  return {rows, {}, chosen};
}

void set_groups(const Arguments& check, const GateOptions& options, GateCall& call) {
  if (options.groups == 0 && options.top_groups == 0) return;
  ExpertGroups groups = checked_groups(check, call.scratch.experts, options.groups);
  check.require_between("top_groups", options.top_groups, 1, groups.count);
  const Index candidates = options.top_groups * groups.size;
  check.require(call.scratch.k <= candidates, "k is ", call.scratch.k, ", expected at most the ", candidates,
                " experts of the top_groups");
  if (options.top_groups == groups.count) return;
  groups.summed = std::min(groups.size, 2);
  call.groups = groups;
  call.top_groups = static_cast<int>(options.top_groups);
}

void check_replicas(const Arguments& check, const Replicas& replicas, Index physical, Device device, void* stream) {
  const HostTable ids(replicas.ids, device, stream);
  const HostTable counts(replicas.counts, replicas.ids.rows, device, stream);
  for (Index expert = 0; expert < replicas.ids.rows; ++expert) {
    check.require(counts(expert) >= 1 && counts(expert) <= replicas.ids.columns, "logical_count[", expert, "] is ",
                  counts(expert), ", expected 1 to ", replicas.ids.columns);
    for (Index i = 0; i < counts(expert); ++i) {
      check.require(live_or_nothing(ids(expert, i), physical) != kNothing, "to_physical_map[", expert, ", ", i,
                    "] is ", ids(expert, i), ", expected 0 to ", physical - 1);
    }
  }
}

void set_placement(const Arguments& check, const GateForward& tensors, const GateOptions& options, void* stream,
                   GateCall& call) {
  const Index logical = call.scratch.experts + options.shared_experts;
  check.require(tensors.to_physical_map.has_value() == tensors.logical_count.has_value(),
                "one of to_physical_map and logical_count is given, expected both or neither");
  call.replicas = {
      as_ids(check("to_physical_map", tensors.to_physical_map)),
      check("logical_count", tensors.logical_count).dtype({DType::kInt32, DType::kInt64}).shape({logical}).vector(),
      static_cast<int>(options.ep_rank)};
  const Index columns = std::max<Index>(call.replicas.ids.columns, 1);
  check("to_physical_map", tensors.to_physical_map).shape({logical, columns});
  const Index physical = call.replicas.ids ? call.scratch.experts + columns - 1 : logical;
  call.shard = checked_shard(check, physical, options.sharding);
  check.require_between("ep_rank", options.ep_rank, 0, options.sharding.ep_size - 1);
  const Device device = tensors.logits.device();
  if (call.replicas.ids && checks_values(device)) check_replicas(check, call.replicas, physical, device, stream);
}

}  // namespace

Index gate_workspace_bytes(Index experts, Index k) {
  const Scratch scratch{static_cast<int>(experts), static_cast<int>(k)};
  return scratch.workspace_blocks() * Scratch::kWarpsPerBlock * scratch.words() * Index{sizeof(Key)};
}

void topk_gate(const TensorView& scores, const TensorView& ids, const OptionalTensor& workspace,
               const Execution& execution) {
  const Device device = scores.device();
  kTopk.run(&GateKernels::topk, checked_topk({kTopk.name(), device}, scores, ids, workspace), device, execution);
}

void group_topk(const TensorView& scores, const TensorView& ids, const OptionalTensor& workspace, Index groups,
                Index summed, const Execution& execution) {
  const Arguments check("group_topk", scores.device());
  TopkCall call = checked_topk(check, scores, ids, workspace);
  call.groups = checked_groups(check, call.scratch.experts, groups);
  check.require_between("k", call.scratch.k, 1, groups);
  check.require_between("summed", summed, 1, call.groups.size);
  call.groups.summed = static_cast<int>(summed);
  kTopk.run(&GateKernels::topk, call, scores.device(), execution);
}

void gate_forward(const GateForward& tensors, const GateOptions& options, const Execution& execution) {
  const Device device = tensors.logits.device();
  const Arguments check(kGate.name(), device);
  check.require_between("shared_experts", options.shared_experts, 0, kMaxCount / 2);
  const Matrix ids = as_matrix(check("ids", tensors.ids).dtype(DType::kInt64).output());
  const Index k = ids.columns - options.shared_experts;
  GateCall call{checked_rows(check, "logits", tensors.logits, k, tensors.workspace),
                checked_weighting(check, options.weighting)};
  const Index tokens = call.logits.rows;
  call.bias = check("bias", tensors.bias).floating().shape({call.logits.columns}).vector();
  call.mask = check("mask", tensors.mask).dtype(DType::kBool).shape({tokens}).vector();
  call.fixed_ids = as_ids(check("fixed_ids", tensors.fixed_ids).shape({tokens, k}));
  call.fixed_mask = check("fixed_mask", tensors.fixed_mask).dtype(DType::kBool).shape({tokens}).vector();
  check.require(tensors.fixed_ids || !tensors.fixed_mask, "fixed_mask is given alone, expected fixed_ids with it");
  set_groups(check, options, call);
  set_placement(check, tensors, options, execution.stream, call);
  check("ids", tensors.ids).shape({tokens, ids.columns});
  call.ids = ids;
  call.weights = as_matrix(check("weights", tensors.weights).floating().shape(tensors.ids.shape()).output());
  call.logical_ids =
      as_matrix(check("logical_ids", tensors.logical_ids).dtype(DType::kInt64).shape({tokens, k}).output());
  kGate.run(&GateKernels::forward, call, device, execution);
}

void gate_backward(const GateBackward& tensors, const Weighting& weighting, const Execution& execution) {
  const Device device = tensors.logits.device();
  const Arguments check(kGate.name(), device);
  const Matrix ids = as_ids(check("logical_ids", tensors.logical_ids));
  const GateGradientCall call{
      checked_rows(check, "logits", tensors.logits, ids.columns, tensors.workspace),
      checked_weighting(check, weighting),
      as_matrix(check("grad_weights", tensors.grad_weights).floating().shape(tensors.logical_ids.shape())), ids,
      as_matrix(check("grad_logits", tensors.grad_logits).like(tensors.logits).output())};
  check("logical_ids", tensors.logical_ids).shape({call.logits.rows, ids.columns});
  kGate.run(&GateKernels::backward, call, device, execution);
}

}  // namespace warpsmith
