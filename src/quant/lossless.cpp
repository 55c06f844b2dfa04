#include "quant/lossless.hpp"

#include "core/host_values.hpp"

namespace warpsmith::quant {

void check_lossless_formats(const Arguments& check, const CastCall& call) {
  const Encoded& in = call.source.codes;
  const bool powers_of_two = in.scaling.rule == ScaleRule::kCeil || in.scaling.rule == ScaleRule::kFloor;
  check.require(call.source.quantized && in.element == Element::kE2M1 && powers_of_two,
                "x is not e2m1 under the ceil or floor rule, expected that for the lossless rule");
  check.require(in.transposed == call.first.transposed && in.block.step_shift > 0,
                "x has its data or its blocks across those of y, expected them to lie alike for the lossless rule");
  check.require(call.outputs == 1 && !call.source.gather,
                "a gather or a second output came with the lossless rule, expected neither");
}

void check_nothing_lost(const Arguments& check, const CastCall& call, Device device, void* stream) {
  const Encoded& out = call.first;
  if (out.data == nullptr) return;
  const HostValues flag({const_cast<float*>(call.skip.flag)}, call.skip.flag == nullptr ? 0 : 1, device, stream);
  if (SkipFlag{static_cast<const float*>(flag.vector().data)}.raised()) return;

  Encoded in = call.source.codes;
  const HostValues scales({in.scales, 1, in.scale_dtype()}, in.grid.size(), device, stream);
  in.scales = scales.vector().data;
  const HostValues codes({out.data, 1, DType::kUInt8}, out.steps, device, stream, out.lines, out.pitch);
  for (Index line = 0; line < out.lines; ++line) {
    for (Index step = 0; step < out.steps; ++step) {
      if (codes.vector().at<std::uint8_t>((line * out.pitch) + step) != kFloat8Nan) continue;
      const float scale = in.scaling.value(in.load_scale(in.scale_offset(line, step)));
      check.require(std::isnan(scale), "x[", out.transposed ? step : line, ", ", out.transposed ? line : step,
                    "] has scale ", scale, ", which a lossless cast cannot hold in e4m3: expected the scales under",
                    " one output block to be within 2^14 of each other");
    }
  }
}

}  // namespace warpsmith::quant
