#pragma once

// The product of the gate's two norm weights, and its gradient. Each call is a pass over their elements.

#include "core/target.hpp"
#include "engram/streams.hpp"

namespace warpsmith::engram {

struct FusedWeightCall {
  Matrix hidden;
  Matrix embed;
  Matrix product;

  [[nodiscard]] Index count() const { return hidden.size(); }

  WS_HOST_DEVICE void operator()(Index item) const {
    const Index stream = item / hidden.columns;
    const Index column = item - (stream * hidden.columns);
    product.at<float>(stream, column) = hidden.number(stream, column) * embed.number(stream, column);
  }
};

struct WeightReduceCall {
  Matrix hidden;
  Matrix embed;
  StreamRows partials;
  Index parts = 0;
  Matrix grad_hidden;
  Matrix grad_embed;
  bool accumulate = true;

  [[nodiscard]] Index count() const { return hidden.size(); }

  WS_HOST_DEVICE void operator()(Index item) const {
    const Index stream = item / hidden.columns;
    const Index column = item - (stream * hidden.columns);
    const float* first =
        static_cast<const float*>(partials.data) + partials.offset(0, stream) + (column * partials.column_stride);
    double total = 0;  // There may be hundreds of parts.
#pragma unroll 16
    for (Index part = 0; part < parts; ++part) total += first[part * partials.row_stride];
    const auto add = [&](const Matrix& gradient, const Matrix& other) {
      if (!gradient) return;
      const float before = accumulate ? gradient.number(stream, column) : 0;
      gradient.set_number(stream, column, fmaf(static_cast<float>(total), other.number(stream, column), before));
    };
    add(grad_hidden, embed);
    add(grad_embed, hidden);
  }
};

struct WeightKernels {
  void (*fuse)(const FusedWeightCall&, const Target&);
  void (*reduce)(const WeightReduceCall&, const Target&);
};

extern const WeightKernels kWeightsCuda;

}  // namespace warpsmith::engram
