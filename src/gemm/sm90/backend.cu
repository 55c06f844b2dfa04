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

/// Contiguous rows, seen as bytes.
Matrices as_bytes(const Matrices& rows) {
  const int size = rows.element_bytes();
  return {rows.data,    rows.rows, rows.columns * size, rows.row_stride * size, 1, rows.group_stride * size,
          DType::kUInt8};
}

/// An operand with a row for each row of the groups. FP8 has its lines along the sums.
CUtensorMap map_of_rows(const GemmCall& call, const Matrices& rows) {
  if (call.sums_rows && rows.element_bytes() == 1) return batched_map(panels(rows.transposed()), 1, 0);
  return ragged_map(panels(rows));
}

/// For b, a part of it or the tail's. Beside FP8, the tail's elements are loaded as bytes.
CUtensorMap map_of_weights(const GemmCall& call, const Matrices& weights) {
  Matrices lines = call.b.column_major() ? weights.transposed() : weights;
  if (call.b.element_bytes() == 1) lines = as_bytes(weights.transposed());
  return batched_map(panels(lines), call.groups.count, lines.group_stride);
}

void map_operands(const GemmCall& call, Arguments& arguments) {
  if (!call.gather) arguments.a[0] = map_of_rows(call, call.a);
  const PartList& parts = call.parts;
  if (parts.count == 0) arguments.b[0] = call.sums_rows ? map_of_rows(call, call.b) : map_of_weights(call, call.b);
  const auto add = [&](const Segment& segment) { arguments.segments[arguments.segment_count++] = segment; };
  if (!parts.along_k) add({.depth = call.a.columns});
  for (int part = 0; part < parts.count; ++part) {
    arguments.b[part] = map_of_weights(call, parts.matrices[part]);
    if (parts.along_k) add({.b_map = part, .first_k = parts.starts[part], .depth = parts.matrices[part].rows});
  }
  if (!call.has_tail()) return;
  arguments.a[Arguments::kTailOfA] =
      map_of_rows(call, call.a.element_bytes() == 1 ? as_bytes(call.tail_a) : call.tail_a);
  arguments.b[Arguments::kTailOfB] = map_of_weights(call, call.tail_b);
  add({.a_map = Arguments::kTailOfA, .b_map = Arguments::kTailOfB, .depth = call.tail_depth()});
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
  const auto launch = call.a.dtype == DType::kBFloat16 ? launch_gemm<BFloat16> : launch_gemm<Float16>;
  launch(prepare_arguments(call, plan, target), plan.blocks, target);
}

}  // namespace

Arguments prepare_arguments(const GemmCall& call, const HopperPlan& plan, const Target& target) {
  int* const counter = plan.balances ? static_cast<int*>(call.workspace) : nullptr;
  if (plan.balances) {
    check_cuda(cudaMemsetAsync(counter, 0, sizeof(int), static_cast<cudaStream_t>(target.stream)),
               "clear the tile counter");
  }
  Arguments arguments{.call = call,
                      .schedule = plan.schedule,
                      .counter = counter,
                      .transposes_out = call.sums_rows && call.out.column_major()};
  map_operands(call, arguments);
  if (call.stores() || (call.epilogue == Epilogue::kExponentials && call.out)) {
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

const GemmKernels kGemmSm90{sm90::multiply, hopper_objection, [](const Proposal& proposal, const Target& target) {
                              return hopper_is_quickest(proposal, target.device);
                            }};

}  // namespace warpsmith
