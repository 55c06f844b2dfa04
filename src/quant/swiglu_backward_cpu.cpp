#include "quant/blocks_cpu.hpp"
#include "quant/swiglu_backward.hpp"

namespace warpsmith::quant {
namespace {

SwigluTerm<> term_at(const SwigluBackwardCall& call, Index row, Index column) {
  return {decoded_at(call.x, row, column), decoded_at(call.x, row, call.y.columns + column), call.limit};
}

void backward_row(const SwigluBackwardCall& call, Index row) {
  const float weight = call.weights.of(row);
  double sum = 0;
  for (Index column = 0; column < call.y.columns; ++column) {
    const SwigluTerm term = term_at(call, row, column);
    const float grad_y = call.grad_y.number(row, column);
    sum += static_cast<double>(grad_y) * term.y();
    call.y.set_number(row, column, term.y() * weight);
    call.grad_x.set_number(row, column, term.grad_gate(grad_y * weight));
    call.grad_x.set_number(row, call.y.columns + column, term.grad_up(grad_y * weight));
  }
  call.set_grad_weight(row, static_cast<float>(sum));
}

// Of the gradient before it is rounded. No run spans its two halves.
Floats<kRun> gradient_run(const SwigluBackwardCall& call, Index row, Index step) {
  const bool of_gate = step < call.y.columns;
  const Index first = of_gate ? step : step - call.y.columns;
  return one_by_one<float, kRun>([&](int i) {
    const SwigluTerm term = term_at(call, row, first + i);
    const float grad_y = call.grad_y.number(row, first + i) * call.weights.of(row);
    return of_gate ? term.grad_gate(grad_y) : term.grad_up(grad_y);
  });
}

void backward(const SwigluBackwardCall& call, const Target& /*target*/) {
  run_pass(ClearingWeights{call.grad_weights});
  parallel_for(call.x.lines, call.x.steps, [&](Index row) { backward_row(call, row); });
  if (call.cast.data == nullptr) return;
  run_pass(Clearing(call.cast));
  CpuCast(call.cast, false, {}, [&](Index row, Index step) { return gradient_run(call, row, step); }).run();
}

}  // namespace

const SwigluBackwardKernels kSwigluBackwardCpu{backward};

}  // namespace warpsmith::quant
