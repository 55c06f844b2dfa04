#include "quant/transpose.hpp"

#include <utility>
#include <vector>

#include "core/registry.hpp"

namespace warpsmith {
namespace {

const Op<TransposeKernels> kTranspose("transpose", {{&kCpuBackend, &kTransposeCpu},
                                                    WS_IF_CUDA({&kCudaBackend, &kTransposeCuda})});

MatrixBatch as_batch(const TensorView& tensor) {
  return {{tensor.data(), tensor.size(-2), tensor.size(-1), tensor.stride(-2), tensor.stride(-1), tensor.dtype()},
          tensor.rank() == 3 ? tensor.stride(0) : 0};
}

}  // namespace

void transpose(const Transpose& tensors, const Execution& execution) {
  const auto& [x, y] = tensors;
  const Arguments check(kTranspose.name(), x.device());
  check("x", x).sized().rank(2, 3);
  std::vector<Index> shape(x.shape().begin(), x.shape().end());
  std::swap(shape[x.rank() - 2], shape[x.rank() - 1]);
  check("y", y).dtype(x.dtype()).shape(shape).output();
  check.require(x.data() != y.data() || x.numel() == 0, "y starts where x does, expected memory of its own");
  const TransposeCall call{x.rank() == 3 ? x.size(0) : 1, as_batch(x), as_batch(y)};
  kTranspose.run(&TransposeKernels::forward, call, x.device(), execution);
}

}  // namespace warpsmith
