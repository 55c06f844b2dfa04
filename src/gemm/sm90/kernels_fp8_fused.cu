#include "gemm/sm90/fp8_cast_epilogue.cuh"
#include "gemm/sm90/fp8_kernel.cuh"
#include "gemm/sm90/glu_epilogues.cuh"

namespace warpsmith::sm90 {

void launch_fp8_fused(const Fp8Arguments& arguments, Index blocks, const Target& target) {
  const GemmCall& call = arguments.call;
  with_float_type(call.out.dtype, [&]<class T>(T) {
    if (arguments.fp8.y.codes != nullptr) {
      launch_fp8_product<GluCastEpilogue>(arguments, blocks, target);
    } else if (call.epilogue == Epilogue::kScatter) {
      launch_fp8_product<ScatterEpilogue<T>>(arguments, blocks, target);
    } else if constexpr (sizeof(T) == 2) {
      const auto launch = call.epilogue == Epilogue::kGlu ? launch_fp8_product<GluEpilogue<T>>
                                                          : launch_fp8_product<GluBackwardEpilogue<T>>;
      launch(arguments, blocks, target);
    }
  });
}

}  // namespace warpsmith::sm90
