#include "core/parallel.hpp"
#include "gemm/scaled/preparation.hpp"

namespace warpsmith::scaled {
namespace {

template <class Pass>
void run_here(const Pass& pass, const Target& /*target*/) {
  run_pass(pass);
}

Index multiply(const Call& call, const Target& target) {
  return multiply_decoded(call, kCpuPasses, kGemmCpu, target);
}

}  // namespace

const Passes kCpuPasses{&quant::kCastBackCpu, &quant::kCastCpu, run_here<Widening>, run_here<Regrouping>};
const Kernels kCpu{multiply};

}  // namespace warpsmith::scaled
