// Turns a call into the Hopper kernel's arguments.

#include <cute/arch/copy_sm90_desc.hpp>

#include "device/launch.cuh"
#include "formats/floats.hpp"
#include "gemm/sm90/arguments.cuh"

namespace warpsmith {
namespace sm90 {
namespace {

/// Block e copies `model` to maps[e], pointing it at group e's own buffer.
__global__ void make_discrete_maps(const __grid_constant__ CUtensorMap model, Vector pointers, CUtensorMap* maps) {
  __shared__ __align__(128) CUtensorMap map;
  if (threadIdx.x == 0) {
    map = model;
    cute::tma_descriptor_replace_addr_in_shared_mem(map, pointers.at<void*>(blockIdx.x));
  }
  __syncwarp();
  cute::tma_descriptor_cp_fence_release(&maps[blockIdx.x], map);
}

TmaRows boxes(const Matrices& matrix, int rows, int columns) {
  return {matrix.data, matrix.dtype, matrix.rows, matrix.columns, matrix.row_stride, rows, columns};
}

TmaRows panels(const Matrices& matrix) { return boxes(matrix, kPanel, 128 / matrix.element_bytes()); }

/// An operand with a row for each row of the groups. FP8 has its lines along the sums.
CUtensorMap map_of_rows(const GemmCall& call, const Matrices& rows) {
  if (call.sums_rows && rows.element_bytes() == 1) return batched_map(panels(rows.transposed()), 1, 0);
  return ragged_map(panels(rows));
}

CUtensorMap map_of_b(const GemmCall& call) {
  if (call.sums_rows) return map_of_rows(call, call.b);
  const bool along = call.b.column_major() || call.b.element_bytes() == 1;
  return batched_map(panels(along ? call.b.transposed() : call.b), call.groups.count, call.b.group_stride);
}

CUtensorMap map_of_out(const GemmCall& call, bool transposes) {
  const Matrices& out = call.out;
  TmaRows rows = boxes(out, kWarpRows, 128 / out.element_bytes());
  if (!call.sums_rows) return ragged_map(rows);
  if (transposes) {
    rows = boxes(out.transposed(), kPieceRowBytes / out.element_bytes(), kWarpRows);
    rows.swizzle = out.element_bytes() == 2 ? CU_TENSOR_MAP_SWIZZLE_32B : CU_TENSOR_MAP_SWIZZLE_NONE;
  }
  return batched_map(rows, call.out_pointers ? 1 : call.groups.count, out.group_stride);
}

void multiply(const GemmCall& call, const Target& target) {
  const HopperPlan plan = plan_hopper(call, target.device);
  if (plan.blocks == 0) return;
  auto launch = call.a.dtype == DType::kBFloat16 ? launch_gemm<BFloat16> : launch_gemm<Float16>;
  if (call.epilogue == Epilogue::kExponentials) launch = launch_exponentials;
  launch(prepare_arguments(call, plan, target), plan.blocks, target);
}

}  // namespace

Arguments prepare_arguments(const GemmCall& call, const HopperPlan& plan, const Target& target) {
  int* const counter = plan.balances ? static_cast<int*>(call.workspace) : nullptr;
  if (plan.balances) {
    check_cuda(cudaMemsetAsync(counter, 0, sizeof(int), static_cast<cudaStream_t>(target.stream)),
               "clear the tile counter");
  }
  Arguments arguments{.b = map_of_b(call),
                      .call = call,
                      .schedule = plan.schedule,
                      .counter = counter,
                      .transposes_out = call.sums_rows && call.out.column_major()};
  if (!call.gather) arguments.a = map_of_rows(call, call.a);
  if (call.epilogue == Epilogue::kStore || call.epilogue == Epilogue::kAccumulate ||
      call.epilogue == Epilogue::kExponentials) {
    arguments.out = map_of_out(call, arguments.transposes_out);
  }
  if (call.out_pointers) {
    const auto past_counter = 128 - (reinterpret_cast<std::uintptr_t>(call.workspace) % 128);
    auto* const maps = reinterpret_cast<CUtensorMap*>(static_cast<char*>(call.workspace) + past_counter);
    launch<make_discrete_maps>(target, {call.groups.count, 32}, arguments.out, call.out_pointers, maps);
    arguments.discrete_outs = maps;
  }
  return arguments;
}

}  // namespace sm90

const GemmKernels kGemmSm90{sm90::multiply, hopper_objection};

}  // namespace warpsmith
