// The cuda backend, and its kernels for the steps that do not pass over the residual.

#include "device/block_reduce.cuh"
#include "device/for_each.cuh"
#include "mhc/coefficients.hpp"
#include "mhc/launches.hpp"
#include "mhc/weights.hpp"

namespace warpsmith::mhc {
namespace {

constexpr int kMaxStageThreads = 192;
constexpr int kTotalThreads = 1024;

/// Spreads a stage of a few tokens over the block.
struct BlockStage {
  Index first;
  int tokens;

  template <class Body>
  __device__ __forceinline__ void operator()(int items, const Body& body) const {
#pragma unroll 1
    for (int index = static_cast<int>(threadIdx.x); index < tokens * items; index += static_cast<int>(blockDim.x)) {
      body(first + (index / items), index % items);
    }
    __syncthreads();
  }
};

template <int Size, class Stages>
__global__ void __launch_bounds__(kMaxStageThreads)
    stages_kernel(const __grid_constant__ Stages step, Index tokens, int each) {
  const Index first = Index{blockIdx.x} * each;
  run_stages<Size>(step, BlockStage{first, static_cast<int>(lesser<Index>(each, tokens - first))});
}

template <class Stages>
void launch_stages(const Stages& step, const Shape& shape, const Target& target) {
  // The forward pass waits on the projection's partial sums, so it gives each mix a thread. The backward pass waits
  // on Sinkhorn's rounds, so it has few enough threads that all of its blocks run at once.
  constexpr bool kForward = std::is_same_v<Stages, Coefficients>;
  const int each = kForward ? kMaxStageThreads / kMixGroup : 16;
  const LaunchShape grid{ceil_div(shape.tokens, each), kForward ? kMaxStageThreads : 128};
  if (shape.streams <= 4) {
    launch<stages_kernel<4, Stages>>(target, grid, step, shape.tokens, each);
  } else {
    launch<stages_kernel<kMhcMaxStreams, Stages>>(target, grid, step, shape.tokens, each);
  }
}

/// A block takes a line of the terms.
__global__ void __launch_bounds__(kTotalThreads)
    affine_backward_kernel(const __grid_constant__ AffineBackward step) {
  const float* terms = step.terms + (blockIdx.x * step.shape.tokens);
  double sum = 0;
#pragma unroll 8
  for (Index token = threadIdx.x; token < step.shape.tokens; token += kTotalThreads) sum += terms[token];
  sum = block_sum(sum);
  if (threadIdx.x == 0) step.set(blockIdx.x, static_cast<float>(sum));
}

struct Launcher {
  const Target& target;

  void operator()(const auto& step) const { launch_step(step, target); }
  void operator()(const Weigh& step) const { launch_pass(WeighPass{step}, target); }
  void operator()(const WeighBackward& step) const { launch_pass(WeighBackwardPass{step}, target); }
  void operator()(const Coefficients& step) const { launch_stages(step, step.shape, target); }
  void operator()(const CoefficientsBackward& step) const { launch_stages(step, step.forward.shape, target); }
  void operator()(const AffineBackward& step) const {
    launch<affine_backward_kernel>(target, {step.shape.mixes + step.shape.scales(), kTotalThreads}, step);
  }
};

void run_steps(const Steps& steps, const Target& target) {
  for (const Step& step : steps) std::visit(Launcher{target}, step);
}

}  // namespace

const Kernels kCuda{run_steps};

}  // namespace warpsmith::mhc
