#include "device/elementwise.cuh"
#include "loss/scale_gradient.hpp"

namespace warpsmith {
namespace {

template <class T, class Wide>
struct Scale {
  using In = Inputs<kLanesOf<T>, Wide>;

  In inputs;
  ScaleCall call;

  [[nodiscard]] __device__ __forceinline__ bool skips(Index row) const {
    return call.in_place && load_float(call.factor, row) == 1;
  }

  __device__ __forceinline__ void emit(Index row, In::Values values, const Slice<In::kLanes>& slice) const {
    const float factor = load_float(call.factor, row);
#pragma unroll
    for (float& value : values[0]) value *= factor;
    store(row_start<T>(call.y, row), slice, values[0]);
  }
};

void scale(const ScaleCall& given, const Target& target) {
  ScaleCall call = given;
  if (call.factor.stride == 0) flatten_if_dense({&call.x, &call.y});
  with_float_types(call.y.dtype, call.x.dtype, [&]<class T, class Wide>(T, Wide) {
    launch_elementwise(target, Scale<T, Wide>{.call = call}, call.y, call.x);
  });
}

}  // namespace

const ScaleKernels kScaleCuda{scale};

}  // namespace warpsmith
