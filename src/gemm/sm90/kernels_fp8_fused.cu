#include "gemm/sm90/fp8_cast_epilogue.cuh"
#include "gemm/sm90/fp8_kernel.cuh"
#include "gemm/sm90/glu_epilogues.cuh"

namespace warpsmith::sm90 {

void launch_fp8_fused(const Fp8Arguments& arguments, Index blocks, const Target& target) {
  const GemmCall& call = arguments.call;
  if (arguments.fp8.y.codes != nullptr) return launch_fp8_product<GluCastEpilogue>(arguments, blocks, target);
  with_float_type(call.out.dtype, [&]<class T>(T) {
    if (call.epilogue == Epilogue::kScatter)
      return launch_fp8_product<ScatterEpilogue<T>>(arguments, blocks, target);
    if constexpr (sizeof(T) == 2) {
      if (call.epilogue == Epilogue::kGlu) return launch_fp8_product<GluEpilogue<T>>(arguments, blocks, target);
      launch_fp8_product<GluBackwardEpilogue<T>>(arguments, blocks, target);
    }
  });
}

}  // namespace warpsmith::sm90
