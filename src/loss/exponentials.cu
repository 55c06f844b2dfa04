#include "device/block_reduce.cuh"
#include "device/launch.cuh"
#include "device/packet.cuh"
#include "loss/exponentials.hpp"

namespace warpsmith {
namespace {

constexpr int kThreads = 256;
constexpr int kLanes = kLanesOf<BFloat16>;

__device__ __forceinline__ float block_peak(float value) {
  return block_reduce(value, [](float own) { return LaneGroup<kWarpSize>{}.max(own); }, -INFINITY);
}

__device__ __forceinline__ void rescale(const ExponentialsRow& row, Index classes, float peak) {
  for (Index column = Index{threadIdx.x} * kLanes; column < classes; column += Index{kThreads} * kLanes) {
    const float factor = row.run_factor(column / kRowDotColumns, peak);
    if (factor == 1) continue;
    BFloat16* const first = row.power(column);
    const auto slice = Slice<kLanes>::at(0, classes - column);
    Floats<kLanes> powers =
        RowReader<BFloat16, kLanes>{first, 1, is_packet_aligned(first), false}.load(slice).floats();
#pragma unroll
    for (float& power : powers) power = ExponentialsRow::rescaled(power, factor);
    store(first, slice, powers);
  }
}

__global__ void __launch_bounds__(kThreads) exponentials_kernel(const __grid_constant__ ExponentialsCall call) {
  const ExponentialsRow row(call, blockIdx.x);
  float peak = row.picked();
  for (Index run = threadIdx.x; run < row.run_count(); run += kThreads) peak = fmaxf(peak, row.run_peak(run));
  peak = block_peak(peak);

  float total = 0;
  bool rescales = false;
  for (Index run = threadIdx.x; run < row.run_count(); run += kThreads) {
    total += row.run_share(run, peak);
    const float factor = row.run_factor(run, peak);
    if (factor != 1 && call.cast.data != nullptr) row.rescale_cast(run, factor);
    rescales |= factor != 1 && call.cast.data == nullptr;
  }
  if (__syncthreads_or(static_cast<int>(rescales)) != 0) rescale(row, call.loss.setting.classes, peak);
  total = block_sum(total);  // Its barrier puts the target's power after the rescaling.
  if (threadIdx.x == 0) row.finish(peak, total);
}

}  // namespace

void finish_exponentials_on_gpu(const ExponentialsCall& call, const Target& target) {
  launch<exponentials_kernel>(target, {call.runs.count, kThreads}, call);
}

}  // namespace warpsmith
