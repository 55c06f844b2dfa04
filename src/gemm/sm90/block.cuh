#pragma once

#include "device/sm90/pipeline.cuh"
#include "gemm/sm90/arguments.cuh"

namespace warpsmith::sm90 {

/// A block's shared memory: as many stages as fit beside each warp's buffer for results.
template <class Math, int WarpBufferBytes>
struct alignas(1024) Block {
  static constexpr int kPanelsOfB = Math::kColumns / kPanel;
  static constexpr int kStageBytes = (kPanelsOfA + kPanelsOfB) * kPanelBytes;
  static constexpr int kStages = ((226 * 1024) - (kMultiplyingWarps * WarpBufferBytes)) / kStageBytes;
  using Position = Ring<kStages>::Position;

  struct Stage {
    cuda::std::array<cuda::std::array<char, kPanelBytes>, kPanelsOfA> a;
    cuda::std::array<cuda::std::array<char, kPanelBytes>, kPanelsOfB> b;
  };

  cuda::std::array<Stage, kStages> stages;
  cuda::std::array<cuda::std::array<char, WarpBufferBytes>, kMultiplyingWarps> buffers;
  TileFeed feed;
  Ring<kStages> ring;
};

}  // namespace warpsmith::sm90
