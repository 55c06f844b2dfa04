#include "gemm/sm90/exponentials_epilogue.cuh"
#include "gemm/sm90/fp8_cast_epilogue.cuh"
#include "gemm/sm90/fp8_kernel.cuh"
#include "gemm/sm90/glu_epilogues.cuh"

namespace warpsmith::sm90 {

void launch_fp8_fused(const Fp8Arguments& arguments, Index blocks, const Target& target) {
  const GemmCall& call = arguments.call;
  if (call.epilogue == Epilogue::kExponentials) {
    launch_fp8<Fp8Math<false, false, true>, ExponentialsEpilogue<CastEpilogue, 1>>(arguments, blocks, target);
    return;
  }
  if (arguments.fp8.y.codes != nullptr) {
    launch_fp8_product<GluCastEpilogue>(arguments, blocks, target);
    return;
  }
  with_float_type(call.out.dtype, [&]<class T>(T) {
    with_epilogue(call.epilogue, [&]<Epilogue Kind>(std::integral_constant<Epilogue, Kind>) {
      if constexpr (Kind == Epilogue::kScatter) {
        launch_fp8_product<ScatterEpilogue<T>>(arguments, blocks, target);
      } else if constexpr (Kind == Epilogue::kGlu && sizeof(T) == 2) {
        launch_fp8_product<GluEpilogue<T, true>>(arguments, blocks, target);
      } else if constexpr (Kind == Epilogue::kGluBackward && sizeof(T) == 2) {
        launch_fp8_product<GluBackwardEpilogue<T, true>>(arguments, blocks, target);
      } else {
        fail(ErrorKind::kBackend, "scaled_mm: no FP8 kernel has this epilogue, which should have been declined");
      }
    });
  });
}

}  // namespace warpsmith::sm90
