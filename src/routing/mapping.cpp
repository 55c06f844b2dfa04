#include "routing/mapping.hpp"

#include "core/registry.hpp"
#include "routing/arguments.hpp"

namespace warpsmith {
namespace {

const Op<MappingKernels> kMapping("expert_mapping",
                                  {{&kCpuBackend, &kMappingCpu}, WS_IF_CUDA({&kCudaBackend, &kMappingCuda})});
const Op<MappingKernels> kGroupCount("group_count",
                                     {{&kCpuBackend, &kMappingCpu}, WS_IF_CUDA({&kCudaBackend, &kMappingCuda})});

Slots checked_slots(const Arguments& check, const TensorView& ids, Index experts, const OptionalTensor& workspace) {
  const Matrix table = as_ids(check("ids", ids));
  check.require_between("the number of slots in ids", table.size(), 0);
  check.require_between("num_experts", experts, 1);
  const Index bytes = ids.device().type == DeviceType::kCpu ? 0 : counting_workspace_bytes(experts);
  return {table, static_cast<int>(experts), static_cast<int*>(check("workspace", workspace).workspace(bytes))};
}

}  // namespace

Index counting_workspace_bytes(Index experts) { return max_chunks(experts) * experts * Index{sizeof(int)}; }

void expert_mapping(const TensorView& ids, const ExpertMapping& mapping, const OptionalTensor& workspace,
                    Index alignment, const Execution& execution) {
  const Device device = ids.device();
  const Arguments check(kMapping.name(), device);
  const Index rows = mapping.pos_to_expert.numel();
  const Index experts = mapping.expert_start.numel();
  const Slots slots = checked_slots(check, ids, experts, workspace);
  check.require_between("rows", rows, 0);
  check.require_between("alignment", alignment, 1, 1 + ((kMaxCount - slots.count()) / experts));

  const auto output = [&](std::string_view name, const TensorView& tensor, Index size) {
    return check(name, tensor).dtype(DType::kInt32).shape({size}).output().contiguous<int>();
  };
  const MappingCall call{
      slots,
      static_cast<int>(alignment),
      static_cast<int>(rows),
      output("pos_to_expert", mapping.pos_to_expert, rows),
      output("pos_to_token", mapping.pos_to_token, rows),
      output("pos_to_token_topk", mapping.pos_to_token_topk, rows),
      as_matrix(
          check("token_topk_to_pos", mapping.token_topk_to_pos).dtype(DType::kInt32).shape(ids.shape()).output()),
      output("expert_start", mapping.expert_start, experts),
      output("expert_end", mapping.expert_end, experts),
      output("num_tokens_per_expert", mapping.num_tokens_per_expert, experts)};
  kMapping.run(&MappingKernels::map, call, device, execution);

  if (checks_values(device)) {
    const HostTable needed({call.expert_end + experts - 1, 1, DType::kInt32}, 1, device, execution.stream);
    check.require(needed(0) <= rows, "rows is ", rows, ", expected at least ", needed(0), " for these ids");
  }
}

void group_count(const TensorView& ids, const TensorView& counts, const OptionalTensor& workspace,
                 const Execution& execution) {
  const Arguments check(kGroupCount.name(), ids.device());
  const CountCall call{checked_slots(check, ids, counts.numel(), workspace),
                       check("counts", counts).dtype(DType::kInt32).rank(1, 1).output().vector()};
  kGroupCount.run(&MappingKernels::count, call, ids.device(), execution);
}

void aux_fi(const TensorView& ids, const TensorView& fractions, const OptionalTensor& workspace, Index aux_topk,
            const Execution& execution) {
  const Arguments check("aux_fi", ids.device());
  check.require_between("aux_topk", aux_topk, 1);
  const Slots slots = checked_slots(check, ids, fractions.numel(), workspace);
  const CountCall call{slots, check("fractions", fractions).dtype(DType::kFloat32).rank(1, 1).output().vector(),
                       static_cast<double>(std::max<Index>(slots.ids.rows, 1)) * static_cast<double>(aux_topk)};
  kGroupCount.run(&MappingKernels::count, call, ids.device(), execution);
}

}  // namespace warpsmith
