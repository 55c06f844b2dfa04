#include "quant/cast_back.hpp"

#include "core/registry.hpp"

namespace warpsmith {
namespace {

const Op<quant::CastBackKernels> kDequantize("dequantize", {{&kCpuBackend, &quant::kCastBackCpu},
                                                            WS_IF_CUDA({&kCudaBackend, &quant::kCastBackCuda})});

}  // namespace

void dequantize(const Quantized& x, const TensorView& y, const Execution& execution) {
  const Device device = quant::device_of(x);
  const Arguments check(kDequantize.name(), device);
  quant::CastBackCall call{quant::checked_input(check, "x", x)};
  call.y = as_matrix(check("y", y).floating().shape({call.x.lines, call.x.steps}).output());
  kDequantize.run(&quant::CastBackKernels::cast_back, call, device, execution);
}

}  // namespace warpsmith
