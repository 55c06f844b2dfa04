#include "gemm/sm90/fp8_kernel.cuh"

namespace warpsmith::sm90 {

void launch_fp8_store(const Fp8Arguments& arguments, Index blocks, const Target& target) {
  with_float_type(arguments.call.out.dtype, [&]<class T>(T) {
    if (!arguments.call.sums_rows) {
      launch_fp8_product<StoreEpilogue<T, false>>(arguments, blocks, target);
    } else if (arguments.fp8.scales_columns) {
      launch_fp8<Fp8Math<true, true>, StoreEpilogue<T, true>>(arguments, blocks, target);
    } else {
      launch_fp8<Fp8Math<true, false>, StoreEpilogue<T, true>>(arguments, blocks, target);
    }
  });
}

}  // namespace warpsmith::sm90
