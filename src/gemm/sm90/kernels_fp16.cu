#include "gemm/sm90/kernel.cuh"

namespace warpsmith::sm90 {

template void launch_gemm<Float16>(const Arguments&, Index, const Target&);

}  // namespace warpsmith::sm90
