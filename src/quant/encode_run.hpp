#pragma once

// From a run of values and its multiplier to stored codes, for host and device.

#include "formats/philox.hpp"
#include "quant/runs.hpp"

namespace warpsmith::quant {

/// The codes of a run under any rule but NVFP4's. `multiplier` is a float, or one for each value.
template <int N, class Codec, class Multiplier>
WS_HOST_DEVICE CodeWords<Codec, N> encode_run(Codec /*codec*/, const Encoded& e, Index step, Floats<N> values,
                                              const Multiplier& multiplier) {
  constexpr bool kNanSpoils = Codec::kElement == Element::kE2M1;
  if constexpr (std::is_same_v<Multiplier, float>) {
    if (kNanSpoils && std::isnan(multiplier)) return {};
    values = times<N>(values, multiplier);
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i)
      values[i] = kNanSpoils && std::isnan(multiplier[i]) ? 0.0F : values[i] * multiplier[i];
  }
  // The codes that pad a line are zero whatever the multiplier.
  if (Codec::kUnit > 1 && !e.regular) values = zero_after<N>(values, e.steps - step);
  return Codec::template encode<N>(values);
}

template <int N, class Multiplier>
WS_HOST_DEVICE void store_run(const Encoded& e, Index line, Index step, const Floats<N>& values,
                              const Multiplier& multiplier) {
  with_codec(e.element, [&](auto codec) {
    run_bytes<N>(codec, e, line, step).store(encode_run<N>(codec, e, step, values, multiplier));
  });
}

/// A block of NVFP4 as it is cast: through the Hadamard transform, if there is one.
WS_HOST_DEVICE Floats<kRun> transformed(const Encoded& e, Floats<kRun> values) {
  if (!e.hadamard) return values;
  values = hadamard(values, e.hadamard_weights);
#pragma unroll
  for (float& value : values) value = round_to<BFloat16>(value);
  return values;
}

/// Those of one block, from the key and the offset in `state`.
WS_HOST_DEVICE Words<kRun / 4> random_bytes(const Words<4>& state, std::uint64_t subsequence) {
  const auto joined = [&](int i) { return state[i] | (std::uint64_t{state[i + 1]} << 32U); };
  return philox_draw(joined(0), subsequence, joined(2));
}

/// Settles the scale of one block of NVFP4, and writes its codes if there is a place for them.
WS_HOST_DEVICE void cast_two_level_block(const Encoded& e, bool given_scales, const Words<4>& random_state,
                                         Index line, Index step, Floats<kRun> values, float amax) {
  const float multiplier =
      e.settle(TwoLevelScaling(e.amax_of(line), e.fast_math), given_scales, amax, e.scale_offset(line, step), true);
  if (e.data == nullptr) return;
  const float zero = e.fast_math ? 0.0F : -0.0F;  // Adding -0 changes nothing.
#pragma unroll
  for (int i = 0; i < kRun; ++i) values[i] = fmaf(values[i], multiplier, zero);
  values = zero_after<kRun>(values, e.steps - step);
  run_bytes<kRun>(E2M1Codec{}, e, line, step)
      .store(e.stochastic ? E2M1Codec::encode<kRun>(values, random_bytes(random_state, e.subsequence(line, step)))
                          : E2M1Codec::encode<kRun>(values));
}

}  // namespace warpsmith::quant
