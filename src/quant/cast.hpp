#pragma once

// What the backends of quantize receive.

#include "core/target.hpp"
#include "quant/source.hpp"

namespace warpsmith::quant {

/// A flag on the device that switches a call off.
struct SkipFlag {
  const float* flag = nullptr;

  [[nodiscard]] WS_HOST_DEVICE bool raised() const { return flag != nullptr && *flag == 1.0F; }
};

struct CastCall {
  Source source;
  Encoded first;
  Encoded second;
  int outputs = 1;
  bool given_scales = false;
  bool finds_amax = false;
  Vector random;
  SkipFlag skip;

  [[nodiscard]] WS_HOST_DEVICE const Encoded& output(int index) const { return index == 0 ? first : second; }

  [[nodiscard]] WS_HOST_DEVICE Words<4> random_state() const {
    if (!random) return {};
    const auto key = random.at<std::uint64_t>(0);
    const auto offset = random.at<std::uint64_t>(1);
    return {static_cast<std::uint32_t>(key), static_cast<std::uint32_t>(key >> 32U),
            static_cast<std::uint32_t>(offset), static_cast<std::uint32_t>(offset >> 32U)};
  }
};

/// Zeroes what must be zero before a cast: the scales' padding, and each amax that is to be found.
class Clearing {
 public:
  explicit Clearing(const CastCall& call) : skip_(call.skip), first_(part(call, 0)), second_(part(call, 1)) {}
  explicit Clearing(const Encoded& output) : first_{output, output.grid.padding(), 0} {}

  [[nodiscard]] Index count() const { return first_.count() + second_.count(); }

  WS_HOST_DEVICE void operator()(Index index) const {
    if (skip_.raised()) return;
    const Part& part = index < first_.count() ? first_ : second_;
    if (index >= first_.count()) index -= first_.count();
    if (index < part.amaxes) {
      part.output.amax[index] = 0.0F;
    } else {
      part.output.store_scale(part.output.grid.padding_offset(index - part.amaxes), 0);
    }
  }

 private:
  struct Part {
    Encoded output;
    Index padding = 0;
    Index amaxes = 0;

    [[nodiscard]] WS_HOST_DEVICE Index count() const { return padding + amaxes; }
  };

  static Part part(const CastCall& call, int index) {
    if (index >= call.outputs) return {};
    const Encoded& output = call.output(index);
    return {output, call.given_scales || output.scales == nullptr ? 0 : output.grid.padding(),
            call.finds_amax ? output.amax_count() : 0};
  }

  SkipFlag skip_;
  Part first_;
  Part second_;
};

struct CastKernels {
  void (*cast)(const CastCall&, const Target&);
};

extern const CastKernels kCastCpu;
extern const CastKernels kCastCuda;

}  // namespace warpsmith::quant
