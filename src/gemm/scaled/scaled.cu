#include "device/for_each.cuh"
#include "gemm/scaled/preparation.hpp"

namespace warpsmith::scaled {
namespace {

Index multiply(const Call& call, const Target& target) {
  return multiply_decoded(call, kCudaPasses, kGemmCuda, target);
}

}  // namespace

const Passes kCudaPasses{&quant::kCastBackCuda, &quant::kCastCuda, launch_pass<Widening>, launch_pass<Regrouping>};
const Kernels kCuda{multiply};

}  // namespace warpsmith::scaled
