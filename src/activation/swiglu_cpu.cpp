#include "activation/swiglu.hpp"
#include "core/parallel.hpp"

namespace warpsmith {
namespace {

// Writes whichever outputs the call has.
template <class T>
void swiglu_row(const SwigluCall& call, Index row) {
  const Vector gate = call.gate.row(row);
  const Vector up = call.up.row(row);
  const Vector y = call.y.row(row);
  const Vector grad_y = call.grad_y.row(row);
  const Vector grad_gate = call.grad_gate.row(row);
  const Vector grad_up = call.grad_up.row(row);
  for (Index j = 0; j < call.gate.width; ++j) {
    const SwigluElement<T> element(to_float(gate.at<T>(j)), to_float(up.at<T>(j)), call.options);
    if (grad_y) {
      const float upstream = to_float(grad_y.at<T>(j));
      grad_gate.at<T>(j) = from_float<T>(element.grad_gate(upstream));
      grad_up.at<T>(j) = from_float<T>(element.grad_up(upstream));
    }
    if (y) y.at<T>(j) = from_float<T>(element.y());
  }
}

void swiglu(const SwigluCall& call, const Target& /*target*/) {
  with_float_type(call.gate.dtype, [&]<class T>(T) {
    parallel_for(call.gate.count, call.gate.width, [&](Index row) { swiglu_row<T>(call, row); });
  });
}

}  // namespace

const SwigluKernels kSwigluCpu{swiglu, swiglu};

}  // namespace warpsmith
