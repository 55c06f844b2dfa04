#include "activation/gated.hpp"
#include "core/parallel.hpp"

namespace warpsmith {
namespace {

// Writes whichever outputs the call has.
template <class T, class Element, class Options>
void gated_row(const GatedCall<Options>& call, Index row) {
  const Vector gate = call.gate.row(row);
  const Vector up = call.up.row(row);
  const Vector y = call.y.row(row);
  const Vector grad_y = call.grad_y.row(row);
  const Vector grad_gate = call.grad_gate.row(row);
  const Vector grad_up = call.grad_up.row(row);
  for (Index j = 0; j < call.gate.width; ++j) {
    const Element element(to_float(gate.at<T>(j)), to_float(up.at<T>(j)), call.options);
    if (grad_y) {
      const float upstream = to_float(grad_y.at<T>(j));
      grad_gate.at<T>(j) = from_float<T>(element.grad_gate(upstream));
      grad_up.at<T>(j) = from_float<T>(element.grad_up(upstream));
    }
    if (y) y.at<T>(j) = from_float<T>(element.y());
  }
}

template <class Options>
void gated(const GatedCall<Options>& call, const Target& /*target*/) {
  with_gated_element(call.gate.dtype, call.options, [&]<class T, class Element>(T, std::type_identity<Element>) {
    parallel_for(call.gate.count, call.gate.width, [&](Index row) { gated_row<T, Element>(call, row); });
  });
}

}  // namespace

const SwigluKernels kSwigluCpu{gated, gated};
const GegluKernels kGegluCpu{gated, gated};

}  // namespace warpsmith
