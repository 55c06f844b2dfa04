#include "core/parallel.hpp"
#include "gemm/scaled/preparation.hpp"

namespace warpsmith::scaled {
namespace {

Index multiply(const Call& call, const Target& target) {
  return multiply_decoded(call, kCpuPasses, kGemmCpu, target);
}

}  // namespace

const Passes kCpuPasses{&quant::kCastBackCpu, &quant::kCastCpu, cpu_pass, cpu_pass};
const Kernels kCpu{multiply};

}  // namespace warpsmith::scaled
