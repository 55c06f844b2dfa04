#include "device/for_each.cuh"
#include "quant/random.hpp"

namespace warpsmith::quant {

const RandomKernels kRandomCuda{launch_pass, launch_pass};

}  // namespace warpsmith::quant
