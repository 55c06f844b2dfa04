#include "activation/swiglu.hpp"
#include "device/elementwise.cuh"

namespace warpsmith {
namespace {

// The inputs are gate, up and, if Backward, grad_y.
template <class T, bool Backward>
struct Swiglu {
  static constexpr int kLanes = kLanesOf<T>;
  using In = std::conditional_t<Backward, Inputs<kLanes, T, T, T>, Inputs<kLanes, T, T>>;

  In inputs;
  SwigluCall call;

  __device__ __forceinline__ void emit(Index row, const In::Values& values, const Slice<kLanes>& slice) const {
    Floats<kLanes> y;
    [[maybe_unused]] Floats<kLanes> grad_gate;
    [[maybe_unused]] Floats<kLanes> grad_up;
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) {
      const SwigluElement<T> element(values[0][lane], values[1][lane], call.options);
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

template <bool Backward>
void swiglu(const SwigluCall& given, const Target& target) {
  SwigluCall call = given;
  flatten_if_dense({&call.gate, &call.up, &call.y, &call.grad_y, &call.grad_gate, &call.grad_up});
  with_float_type(call.gate.dtype, [&]<class T>(T) {
    if constexpr (Backward) {
      launch_elementwise(target, Swiglu<T, true>{.call = call}, call.grad_gate, call.gate, call.up, call.grad_y);
    } else {
      launch_elementwise(target, Swiglu<T, false>{.call = call}, call.y, call.gate, call.up);
    }
  });
}

}  // namespace

const SwigluKernels kSwigluCuda{swiglu<false>, swiglu<true>};

}  // namespace warpsmith
