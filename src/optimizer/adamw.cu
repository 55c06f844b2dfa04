#include "device/for_each.cuh"
#include "optimizer/batch.cuh"

namespace warpsmith {
namespace optimizer {
namespace {

constexpr int kThreadPackets = 2;  // Of each operand, all loaded before the first is used.

template <class T, class Moment>
struct FlatTensor {
  static constexpr int kLanes = kLanesOf<T>;
  static constexpr Index kBlockElements = Index{kThreads} * kThreadPackets * kLanes;
  using Dense = DenseTensor<T, Moment, kLanes>;
  using Many = Batch<AdamWSettings, FlatTensor, 128>;

  Dense dense;
  Index size;

  static FlatTensor of(const AdamWOperands* x) { return {Dense::of(*x), x->size()}; }
  static Index blocks(const AdamWOperands* x) { return ceil_div(x->size(), kBlockElements); }
};

template <class T, class Moment>
__global__ void __launch_bounds__(kThreads, 4)
    adamw_kernel(const __grid_constant__ typename FlatTensor<T, Moment>::Many batch) {
  using Tensor = FlatTensor<T, Moment>;
  constexpr int kLanes = Tensor::kLanes;
  if (batch.settings.skips()) return;
  const int index = batch.tensor_of(blockIdx.x);
  const auto& [x, size] = batch.tensors[index];
  const float step_number = *x.step;
  const Index first = ((blockIdx.x - batch.first_blocks[index]) * Tensor::kBlockElements) + (threadIdx.x * kLanes);
  array<typename Tensor::Dense::Loaded, kThreadPackets> packets;
#pragma unroll
  for (int i = 0; i < kThreadPackets; ++i) {
    packets[i] = x.load(Slice<kLanes>::at(first + (Index{i} * kThreads * kLanes), size));
  }

  const AdamWStep<T, Moment> step(batch.settings, step_number, x.key);
#pragma unroll
  for (const auto& loaded : packets) {
    if (loaded.slice.empty()) return;
    x.update(step, loaded);
  }
}

void update(const AdamWCall& call, const Target& target) {
  for_each_kind(call.tensors, [&]<class T, class Moment>(T, Moment, std::span<const AdamWOperands*> alike) {
    const auto strided = std::ranges::partition(alike, &AdamWOperands::dense);
    for (const AdamWOperands* x : strided)
      launch_pass(AdamWPass<T, Moment, kDrawElements>{call.settings, *x}, target);
    FlatTensor<T, Moment>::Many::template run<adamw_kernel<T, Moment>>(
        call.settings, alike.first(alike.size() - strided.size()), target);
  });
  update_and_cast(call, target);
}

}  // namespace
}  // namespace optimizer

const AdamWKernels kAdamWCuda{optimizer::update};

}  // namespace warpsmith
