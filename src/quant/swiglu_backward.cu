// A block of threads for each row, since the gradient of its weight is a sum along it.

#include "device/for_each.cuh"
#include "quant/readers.cuh"
#include "quant/row_runs.cuh"
#include "quant/swiglu_backward.hpp"

namespace warpsmith::quant {
namespace {

constexpr int kValues = 8;
constexpr int kMostThreads = 64;  // Small blocks keep their loads out of step with each other.

// Returns what the run adds to the row's sum. The whole warp calls it.
template <class T>
__device__ __forceinline__ float backward_run(const SwigluBackwardCall& call, bool regular, Index row, Index column,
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
    const Floats<kValues> grad_y = load_packet<T, kValues>(call.grad_y, regular, row, column, width).floats();
    Floats<kValues> gate = gate_run.values(call.x, row, column, width);
    Floats<kValues> up = up_run.values(call.x, row, width + column, 2 * width);
    if (!regular) Slice<kValues>::at(column, width).mask(0.0F, gate, up);
    Floats<kValues> y;
    with_swiglu_terms<kValues>(gate, up, call.limit, [&](int i, const auto& term) {
      sum += grad_y[i] * term.y();
      y[i] = term.y() * weight;
      grad_gate[i] = term.grad_gate(grad_y[i] * weight);
      grad_up[i] = term.grad_up(grad_y[i] * weight);
    });
    store_floats<kValues>(call.y, regular, row, column, width, y);
    store_floats<kValues>(call.grad_x, regular, row, column, width, grad_gate);
    store_floats<kValues>(call.grad_x, regular, row, width + column, 2 * width, grad_up);
  }
  if (call.cast.data != nullptr) {
    cast_in_lanes<kValues>(call.cast, false, grad_gate, row, column, call.cast.scale_offset(row, column), live);
    cast_in_lanes<kValues>(call.cast, false, grad_up, row, width + column,
                           call.cast.scale_offset(row, width + column), live);
  }
  return sum;
}

// The usual call: E4M3 in blocks of 1 x G with FP32 scales, by rows or columns, and bfloat16 everywhere else.
bool is_usual(const Encoded& e) {
  return e.element == Element::kE4M3 && e.scaling.type == ScaleType::kFloat32 && e.regular &&
         e.block.line_shift == 0 && !e.whole_lines();
}

// Says so in a copy of the arguments, so that the compiler drops every other case.
__device__ __forceinline__ void make_usual(Encoded& e) {
  e.element = Element::kE4M3;
  e.scaling.type = ScaleType::kFloat32;
  e.regular = true;
  e.transposed = false;
  e.block.line_shift = e.grid.rows.group_shift = e.grid.columns.group_shift = 0;
  e.block.step_shift = max(e.block.step_shift, kRunShift);
}

template <class T, bool Usual>
__global__ void __launch_bounds__(kMostThreads, 16) swiglu_backward_kernel(SwigluBackwardCall call, bool regular) {
  if constexpr (Usual) {
    make_usual(call.x);
    make_usual(call.cast);
    call.y.dtype = call.grad_x.dtype = DType::kBFloat16;
    call.y.columns &= -kValues;
  }
  const Index row = blockIdx.x;
  const float weight = call.weights.of(row);
  float sum = 0.0F;
  for (Index first = 0; first < call.y.columns; first += Index{blockDim.x} * kValues) {
    sum += backward_run<T>(call, Usual || regular, row, first + (Index{threadIdx.x} * kValues), weight);
  }
  if (!call.grad_weights) return;
  sum = block_sum(sum);
  if (threadIdx.x == 0) call.set_grad_weight(row, sum);
}

void backward(const SwigluBackwardCall& call, const Target& target) {
  launch_pass(ClearingWeights{call.grad_weights}, target);
  launch_pass(Clearing(call.cast), target);
  const LaunchShape shape{call.x.lines, threads_for_row(ceil_div(call.y.columns, kValues), kMostThreads)};
  const auto floats = {call.grad_y, call.y, call.grad_x};
  const bool regular = call.y.columns % kValues == 0 &&
                       std::ranges::all_of(floats, [](const Matrix& m) { return m.splits_into(kPacketBytes); });
  if (regular && is_usual(call.x) && (call.cast.data == nullptr || is_usual(call.cast)) &&
      std::ranges::all_of(floats, [](const Matrix& m) { return m.dtype == DType::kBFloat16; })) {
    launch<swiglu_backward_kernel<BFloat16, true>>(target, shape, call, regular);
  } else {
    with_float_type(call.grad_y.dtype,
                    [&]<class T>(T) { launch<swiglu_backward_kernel<T, false>>(target, shape, call, regular); });
  }
}

}  // namespace

const SwigluBackwardKernels kSwigluBackwardCuda{backward};

}  // namespace warpsmith::quant
