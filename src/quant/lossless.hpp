#pragma once

// The lossless cast of E2M1 to E4M3, for host and device. Its scales come from the input's scales alone, so it is
// two passes: one over the output's blocks and one over its runs.

#include "quant/cast.hpp"

namespace warpsmith::quant {

struct LosslessScales {
  CastCall call;

  [[nodiscard]] Index count() const {
    return call.given_scales ? 0 : call.first.grid.rows.count * call.first.grid.columns.count;
  }

  WS_HOST_DEVICE void operator()(Index index) const {
    if (call.skip.raised()) return;
    const Encoded& in = call.source.codes;
    const Encoded& out = call.first;
    const Index row = index / out.grid.columns.count;
    const Index column = index % out.grid.columns.count;
    const Span rows = under(row, out.block.line_shift, out.lines, in.block.line_shift);
    const Span columns = under(column, out.block.step_shift, out.steps, in.block.step_shift);
    std::uint32_t greatest = 0;
    for (Index r = rows.first; r <= rows.last; ++r) {
      for (Index c = columns.first; c <= columns.last; ++c) {
        const std::uint32_t exponent = bits_of(in.scaling.value(in.load_scale(in.grid.offset(r, c)))) >> 23U;
        if (exponent > greatest && exponent < Float8E8M0::kNan) greatest = exponent;
      }
    }
    constexpr std::uint32_t kHeadroom = 6;  // 6 · 2^6 is the most that E4M3 holds of E2M1's largest value.
    out.store_scale(out.grid.offset(row, column), out.scaling.lowered(greatest, kHeadroom).stored);
  }

 private:
  struct Span {
    Index first;
    Index last;
  };

  /// The input's blocks under an output block, on one axis.
  static WS_HOST_DEVICE Span under(Index block, int shift, Index extent, int input_shift) {
    const Index end = (block + 1) << shift;
    return {(block << shift) >> input_shift, (lesser(end, extent) - 1) >> input_shift};
  }
};

/// A value that E4M3 cannot hold under its scale becomes NaN.
struct LosslessCodes {
  CastCall call;

  [[nodiscard]] WS_HOST_DEVICE Index runs() const { return ceil_div(call.first.steps, kRun); }
  [[nodiscard]] Index count() const { return call.first.data == nullptr ? 0 : call.first.lines * runs(); }

  WS_HOST_DEVICE void operator()(Index index) const {
    if (call.skip.raised()) return;
    const Encoded& in = call.source.codes;
    const Encoded& out = call.first;
    const Index line = index / runs();
    const Index step = (index - (line * runs())) * kRun;
    const auto run = CodedRun<kRun>::load(in, line, step);
    const float multiplier = out.scaling.given(out.load_scale(out.scale_offset(line, step))).multiplier;
    const Floats<kRun> values = run.unscaled(Element::kE2M1);
    Floats<kRun> scaled = times<kRun>(values, in.scaling.value(run.scale) * multiplier);

    using Codec = Float8Codec<Float8E4M3>;
    const Floats<kRun> held = Codec::decode<kRun>(Codec::encode<kRun>(scaled));
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      if (held[i] != scaled[i] || (held[i] == 0.0F && values[i] != 0.0F)) scaled[i] = NAN;
    }
    run_bytes<kRun>(Codec{}, out, line, step).store(Codec::encode<kRun>(scaled));
  }
};

/// Throws unless the call's source can be cast without loss, as far as its formats say.
void check_lossless_formats(const Arguments& check, const CastCall& call);

/// After the cast: throws if a value was lost.
void check_nothing_lost(const Arguments& check, const CastCall& call, Device device, void* stream);

}  // namespace warpsmith::quant
