#include "gemm/sm90/exponentials_epilogue.cuh"
#include "gemm/sm90/kernel.cuh"

namespace warpsmith::sm90 {

template void launch_gemm<BFloat16>(const Arguments&, Index, const Target&);

void launch_exponentials(const Arguments& arguments, Index blocks, const Target& target) {
  launch_kernel<Wgmma<BFloat16, 256, true, true>, ExponentialsEpilogue<StoreEpilogue<BFloat16, false>, 2>>(
      arguments, blocks, target);
}

}  // namespace warpsmith::sm90
