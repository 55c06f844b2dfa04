#include "activation/gated.hpp"
#include "device/elementwise.cuh"

namespace warpsmith {
namespace {

// The inputs are gate, up and, if Backward, grad_y.
template <class T, class Element, class Options, bool Backward>
struct Gated {
  static constexpr int kLanes = kLanesOf<T>;
  using In = std::conditional_t<Backward, Inputs<kLanes, T, T, T>, Inputs<kLanes, T, T>>;

  In inputs;
  GatedCall<Options> call;

  __device__ __forceinline__ void emit(Index row, const In::Values& values, const Slice<kLanes>& slice) const {
    Floats<kLanes> y;
    [[maybe_unused]] Floats<kLanes> grad_gate;
    [[maybe_unused]] Floats<kLanes> grad_up;
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) {
      const Element element(values[0][lane], values[1][lane], call.options);
      y[lane] = element.y();
      if constexpr (Backward) {
        grad_gate[lane] = element.grad_gate(values[2][lane]);
        grad_up[lane] = element.grad_up(values[2][lane]);
      }
    }
    if constexpr (Backward) {
      store(row_start<T>(call.grad_gate, row), slice, grad_gate);
      store(row_start<T>(call.grad_up, row), slice, grad_up);
    }
    if (call.y) store(row_start<T>(call.y, row), slice, y);
  }
};

template <bool Backward, class Options>
void gated(const GatedCall<Options>& given, const Target& target) {
  GatedCall<Options> call = given;
  flatten_if_dense({&call.gate, &call.up, &call.y, &call.grad_y, &call.grad_gate, &call.grad_up});
  with_gated_element(call.gate.dtype, call.options, [&]<class T, class Element>(T, std::type_identity<Element>) {
    const Gated<T, Element, Options, Backward> op{.call = call};
    if constexpr (Backward) {
      launch_elementwise(target, op, call.grad_gate, call.gate, call.up, call.grad_y);
    } else {
      launch_elementwise(target, op, call.y, call.gate, call.up);
    }
  });
}

}  // namespace

const SwigluKernels kSwigluCuda{gated<false>, gated<true>};
const GegluKernels kGegluCuda{gated<false>, gated<true>};

}  // namespace warpsmith
