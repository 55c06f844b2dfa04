// A block of threads for each row, since the gradient of its weight is a sum along it.

#include "device/for_each.cuh"
#include "quant/readers.cuh"
#include "quant/row_runs.cuh"
#include "quant/swiglu_backward.hpp"

extern "C" int ws_tune[8];

namespace warpsmith::quant {
namespace {

constexpr int kValues = 8;
constexpr int kMostThreads = 256;

// Returns what the run adds to the row's sum. The whole warp calls it.
template <class T>
__device__ __forceinline__ float backward_run(const SwigluBackwardCall& call, Index row, Index column,
                                              float weight) {
  const Index width = call.y.columns;
  const bool live = column < width;
  Floats<kValues> grad_gate{};
  Floats<kValues> grad_up{};
  float sum = 0.0F;
  if (live) {
    CodeRunReader<kValues> gate_run;
    CodeRunReader<kValues> up_run;
    gate_run.load(call.x, row, column);
    up_run.load(call.x, row, width + column);
    const Floats<kValues> grad_y = load_packet<T, kValues>(call.grad_y, row, column, width).floats();
    Floats<kValues> gate = gate_run.values(call.x, row, column, width);
    Floats<kValues> up = up_run.values(call.x, row, width + column, 2 * width);
    Slice<kValues>::at(column, width).mask(0.0F, gate, up);
    Floats<kValues> y;
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      const SwigluTerm term(gate[i], up[i], call.limit);
      sum += grad_y[i] * term.y();
      y[i] = term.y() * weight;
      grad_gate[i] = term.grad_gate(grad_y[i] * weight);
      grad_up[i] = term.grad_up(grad_y[i] * weight);
    }
    store_floats<kValues>(call.y, row, column, width, y);
    store_floats<kValues>(call.grad_x, row, column, width, grad_gate);
    store_floats<kValues>(call.grad_x, row, width + column, 2 * width, grad_up);
  }
  if (call.cast.data != nullptr) {
    cast_in_lanes<kValues>(call.cast, false, grad_gate, row, column, live);
    cast_in_lanes<kValues>(call.cast, false, grad_up, row, width + column, live);
  }
  return sum;
}

template <class T>
__global__ void __launch_bounds__(kMostThreads, 4)
    swiglu_backward_kernel(const __grid_constant__ SwigluBackwardCall call) {
  const Index row = blockIdx.x;
  const float weight = call.weights.of(row);
  float sum = 0.0F;
  for (Index first = 0; first < call.y.columns; first += Index{blockDim.x} * kValues) {
    sum += backward_run<T>(call, row, first + (Index{threadIdx.x} * kValues), weight);
  }
  if (!call.grad_weights) return;
  sum = block_reduce(sum, [](float a, float b) { return a + b; });
  if (threadIdx.x == 0) call.set_grad_weight(row, sum);
}

void backward(const SwigluBackwardCall& call, const Target& target) {
  launch_pass(ClearingWeights{call.grad_weights}, target);
  launch_pass(Clearing(call.cast), target);
  const LaunchShape shape{call.x.lines,
                          threads_for_row(ceil_div(call.y.columns, kValues), kMostThreads >> ws_tune[1])};
  with_float_type(call.grad_y.dtype, [&]<class T>(T) { launch<swiglu_backward_kernel<T>>(target, shape, call); });
}

}  // namespace

const SwigluBackwardKernels kSwigluBackwardCuda{backward};

}  // namespace warpsmith::quant
