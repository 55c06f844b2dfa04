// Chooses Hopper's route for quantized operands.

#include "gemm/plan.hpp"
#include "gemm/scaled/preparation.hpp"

namespace warpsmith::scaled {
namespace {

std::string objection(const Call& call, const DeviceInfo& device) {
  if (!call.fits_bfloat16()) return "bfloat16 does not hold the operands' values";
  Preparation rehearsal(call);
  prepare_floats(rehearsal);
  return hopper_objection(rehearsal.gemm, device);
}

Index multiply(const Call& call, const Target& target) {
  return multiply_decoded(call, kCudaPasses, kGemmSm90, target);
}

}  // namespace

const Kernels kSm90{multiply, objection};

}  // namespace warpsmith::scaled
