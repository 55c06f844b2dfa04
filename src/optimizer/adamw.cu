#include "device/elementwise.cuh"
#include "optimizer/adamw.hpp"

namespace warpsmith {
namespace {

template <class T>
struct AdamW {
  using In = Inputs<kLanesOf<T>, T, T, T, T>;

  In inputs;
  AdamWCall call;

  __device__ __forceinline__ void emit(Index row, In::Values values, const Slice<In::kLanes>& slice) const {
    auto& [parameter, gradient, mean, square] = values;
    const AdamWStep step(call);
#pragma unroll
    for (int lane = 0; lane < In::kLanes; ++lane)
      step.apply(parameter[lane], gradient[lane], mean[lane], square[lane]);
    store(row_start<T>(call.parameter, row), slice, parameter);
    store(row_start<T>(call.exp_avg, row), slice, mean);
    store(row_start<T>(call.exp_avg_sq, row), slice, square);
  }
};

void update(const AdamWCall& given, const Target& target) {
  AdamWCall call = given;
  flatten_if_dense({&call.parameter, &call.gradient, &call.exp_avg, &call.exp_avg_sq});
  with_float_type(call.parameter.dtype, [&]<class T>(T) {
    launch_elementwise(target, AdamW<T>{.call = call}, call.parameter, call.parameter, call.gradient, call.exp_avg,
                       call.exp_avg_sq);
  });
}

}  // namespace

const AdamWKernels kAdamWCuda{update};

}  // namespace warpsmith
