// The kernel for groups of few rows, which reads block-scaled weights once and never writes them decoded.

#include <cuda_pipeline_primitives.h>

#include "device/cache_hints.cuh"
#include "device/for_each.cuh"
#include "gemm/plan.hpp"
#include "gemm/scaled/few_rows_finish.cuh"
#include "gemm/scaled/few_rows_loads.cuh"
#include "gemm/scaled/few_rows_parts.cuh"
#include "gemm/scaled/few_rows_sums.cuh"
#include "gemm/scaled/preparation.hpp"

namespace warpsmith::scaled {
namespace few {
namespace {

/// The scales of the first stage and the codes of the first two are on their way.
template <class W>
__device__ __forceinline__ void multiply(Loader<W>& loader, const Part& part, Block& block) {
  const int end = part.end;
  const int rows = part.rows;
  loader.copy_rows(part.first);
  // Rows and codes are committed apart, so that the newest codes may stay in flight.
  __pipeline_commit();
  __pipeline_commit();
  Sums<W> sums;
  int slot = 0;
#pragma unroll 1
  for (int stage = part.first; stage < end; ++stage) {
    loader.store_scales(stage);
    __pipeline_wait_prior(1);
    Sums<W>::publish(rows);
    __syncthreads();
    if (stage + 1 < end) {
      loader.fetch_scales(stage + 1);
      loader.copy_rows(stage + 1);
    }
    __pipeline_commit();
    if (stage + 2 < end) loader.copy_codes(stage + 2, slot == 0 ? kCodeSlots - 1 : slot - 1);
    __pipeline_commit();
    sums.add(block, stage, slot, rows);
    slot = slot == kCodeSlots - 1 ? 0 : slot + 1;
  }
  __syncthreads();
  sums.store(block, rows);
}

template <class W>
__global__ void __launch_bounds__(kThreads, 2) few_rows_gemm(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(1024) char shared[];  // NOLINT(modernize-avoid-c-arrays)
  Block& block = *reinterpret_cast<Block*>(shared);
  const GroupTable& groups = arguments.call.groups;
  if (groups.bounds && threadIdx.x < groups.count) prefetch_to_l2(&groups.bounds.at<std::int32_t>(threadIdx.x));
  const auto part_in = [&](unsigned round) -> Part& { return block.parts[round % block.parts.size()]; };
  for (unsigned round = 0;; ++round) {
    if (round % kWarps == 0) {  // Each warp finds one of the next parts.
      const Part part = find_part(arguments, ((round + warp_index()) * gridDim.x) + blockIdx.x);
      if (lane_index() == 0) part_in(round + warp_index()) = part;
    }
    __syncthreads();
    // A part is finished only once the next one's weights have been asked for.
    const Part& part = part_in(round);
    Loader<W> loader(arguments, part, block);
    if (part.first < part.end) {
      loader.copy_codes(part.first, 0);
      loader.fetch_scales(part.first);
      if (part.first + 1 < part.end) loader.copy_codes(part.first + 1, 1);
    }
    if (round > 0) {
      Finisher(arguments, part_in(round - 1), block).run();
      __syncthreads();
    } else {
      await_last_kernel();
    }
    if (part.tile.group < 0) break;
    if (part.first < part.end) multiply(loader, part, block);
  }
}

/// Where the code was built for Hopper or later, the kernel starts on the weights while `a` is being packed.
template <class Codec, class Scale>
void launch_beside_packing(const Arguments& arguments, Index blocks, const Target& target) {
  const LaunchShape shape{blocks, kThreads, kSharedBytes, 1, can_overlap(target.device)};
  launch<few_rows_gemm<Weights<Codec, Scale>>>(target, shape, arguments);
}

bool scales_in_words(const quant::Encoded& b, int group_steps) {
  return b.grid.columns.stride == 1 && b.grid.rows.stride % 4 == 0 &&
         reinterpret_cast<std::uintptr_t>(b.scales) % 4 == 0 && group_steps % (4 << b.block.step_shift) == 0;
}

bool stores_plainly(const GemmCall& call) {
  return call.epilogue == Epilogue::kStore && call.out.dtype == DType::kBFloat16 &&
         as_matrix(call.out).splits_into(sizeof(uint2));
}

/// Both launches of a call.
class Launches {
 public:
  void prepare(const Call& call, Preparation& preparation) {
    const bool transposed_a = call.a && call.a->transposed;
    if (transposed_a) preparation.decode_a();
    const quant::Encoded a = transposed_a ? quant::Encoded{} : preparation.blocks_of_a();
    const quant::Encoded b = preparation.blocks_of_b();
    preparation.hold_results();

    const GemmCall& gemm = preparation.gemm;
    const int piece_shift = b.element == Element::kE2M1 ? 2 : 1;
    const int stage_chunks = kPieces << piece_shift;
    const auto stages = static_cast<int>(ceil_div(gemm.a.columns, Index{stage_chunks} * kChunk));
    const TileSchedule schedule = gemm.schedule(kTileRows, kTileColumns);
    const int most_shift = split_shift(schedule.column_tiles(), stages);
    const Index saved = most_shift > 0 ? std::min<Index>(most_units(schedule) << most_shift, kWantedParts) : 0;
    most_parts_ = std::max(most_units(schedule), saved);

    auto* const packed =
        static_cast<uint4*>(preparation.take(Index{gemm.groups.rows} * stages * stage_chunks * 16));
    auto* const saved_sums = static_cast<float4*>(preparation.take(saved * kTileRows * kTileColumns * 4));
    auto* const arrivals = static_cast<int*>(preparation.take(kWantedParts * sizeof(int)));
    const int group_steps = call.transposes_b ? 0 : call.stack_pitch;
    packing_ = {packed, stages, piece_shift, arrivals, gemm, a};
    arguments_ = {.stages = stages,
                  .column_tiles = schedule.column_tiles(),
                  .group_lines = call.stack_pitch - group_steps,
                  .group_steps = group_steps,
                  .scales_in_words = scales_in_words(b, group_steps),
                  .stores_plainly = stores_plainly(gemm),
                  .a = packed,
                  .saved_sums = saved_sums,
                  .arrivals = arrivals,
                  .call = gemm,
                  .b = b};
  }

  void run(const Target& target) const {
    const quant::Encoded& b = arguments_.b;
    auto* launch = launch_beside_packing<E2M1Codec, Float8E8M0>;
    if (b.scaling.type == ScaleType::kE4M3) launch = launch_beside_packing<E2M1Codec, Float8E4M3>;
    if (b.element == Element::kE4M3) launch = launch_beside_packing<Float8Codec<Float8E4M3>, Float8E8M0>;
    if (b.element == Element::kE5M2) launch = launch_beside_packing<Float8Codec<Float8E5M2>, Float8E8M0>;
    launch_pass(packing_, target);
    launch(arguments_, std::min(most_parts_, resident_blocks(target.device, kSharedBytes)), target);
  }

 private:
  Packing packing_{};
  Arguments arguments_{};
  Index most_parts_ = 0;
};

}  // namespace
}  // namespace few

Index multiply_few_rows(const Call& call, const Target& target) {
  few::Launches launches;
  return prepare_and_multiply(
      call, kCudaPasses, target, [&](Preparation& preparation) { launches.prepare(call, preparation); },
      [&](const GemmCall& /*gemm*/) { launches.run(target); });
}

}  // namespace warpsmith::scaled
