#include "quant/random.hpp"

#include "core/parallel.hpp"
#include "core/registry.hpp"

namespace warpsmith {
namespace {

const quant::RandomKernels kRandomCpu{cpu_pass, cpu_pass};
const Op<quant::RandomKernels> kRandom("quant_random", {{&kCpuBackend, &kRandomCpu},
                                                        WS_IF_CUDA({&kCudaBackend, &quant::kRandomCuda})});

}  // namespace

void philox(const TensorView& state, const TensorView& words, const Execution& execution) {
  const Arguments check("philox", state.device());
  const quant::PhiloxCall call{as_matrix(check("state", state).dtype(DType::kInt64)),
                               as_matrix(check("words", words).dtype(DType::kInt32).output())};
  check("state", state).shape({call.state.rows, 3});
  check("words", words).shape({call.state.rows, round_up(call.words.columns, 4)});
  kRandom.run(&quant::RandomKernels::philox, call, state.device(), execution);
}

void round_stochastically(const TensorView& x, const TensorView& random, const TensorView& codes,
                          const Execution& execution) {
  const Arguments check("round_stochastically", x.device());
  const quant::RoundingCall call{x.numel(), check("x", x).dtype(DType::kFloat32).rank(1, 1).vector(),
                                 check("random", random).dtype(DType::kUInt8).shape(x.shape()).vector(),
                                 check("codes", codes).like(random).output().vector()};
  kRandom.run(&quant::RandomKernels::round, call, x.device(), execution);
}

}  // namespace warpsmith
