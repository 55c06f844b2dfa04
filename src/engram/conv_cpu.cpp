#include <algorithm>

#include "core/parallel.hpp"
#include "engram/conv.hpp"
#include "formats/fast_math.hpp"

namespace warpsmith::engram {
namespace {

// What one token's stream sees of the normed values. Tap 0 is the token itself, and the last row of the filter.
class Window {
 public:
  Window(const ConvInputs& call, Index token, Index stream) {
    for (; taps_ < call.taps; token -= call.dilation) {
      const Index index = (token * call.extent.streams) + stream;
      scales_[taps_] = call.statistics[index].gate * call.inverse_rms[index];
      values_[taps_] = call.v.row(token);
      filters_[taps_] = call.filter.row(call.taps - 1 - taps_, stream);
      ++taps_;
      if (!call.continues(token)) break;
    }
  }

  [[nodiscard]] int taps() const { return taps_; }
  [[nodiscard]] float normed(int tap, Index column) const {
    return scales_[tap] * load_float(values_[tap], column);
  }
  [[nodiscard]] float filter(int tap, Index column) const { return filters_[tap].at<float>(column); }

  [[nodiscard]] float convolved(Index column) const {
    float sum = 0;
    for (int tap = 0; tap < taps_; ++tap) sum += filter(tap, column) * normed(tap, column);
    return sum;
  }

 private:
  int taps_ = 0;
  std::array<float, kEngramMaxTaps> scales_{};
  std::array<Vector, kEngramMaxTaps> values_;
  std::array<Vector, kEngramMaxTaps> filters_;
};

void forward(const ConvCall& call, const Target& /*target*/) {
  const Extent extent = call.extent;
  parallel_for(extent.tokens * extent.streams, extent.width, [&](Index index) {
    const Index token = index / extent.streams;
    const Index stream = index % extent.streams;
    const Window window(call, token, stream);
    const Vector x = call.x.row(token, stream);
    const Vector v = call.v.row(token);
    const Vector y = call.y.row(token, stream);
    for (Index j = 0; j < extent.width; ++j) {
      const float c = window.convolved(j);
      const float u = call.statistics[index].gate * load_float(v, j);
      store_float(y, j, load_float(x, j) + u + (c * fast_sigmoid(c)));
    }
  });
}

Index workspace_bytes(const ConvInputs& /*call*/, const Target& /*target*/) { return 0; }

constexpr int kBandColumns = 64;

// Walks back along each chain of tokens that are `dilation` apart, for a band of one stream's columns.
void band_gradients(const ConvGradientCall& call, Index stream, Index first, int columns) {
  const Extent extent = call.extent;
  std::array<std::array<double, kBandColumns>, kEngramMaxTaps> grad_filter{};
  for (Index last = greater(extent.tokens - call.dilation, 0); last < extent.tokens; ++last) {
    std::array<std::array<float, kBandColumns>, kEngramMaxTaps> pending{};  // For this token and those before it.
    for (Index token = last; token >= 0; token -= call.dilation) {
      const Window window(call, token, stream);
      for (int j = 0; j < columns; ++j) {
        const Index column = first + j;
        const float c = window.convolved(column);
        const float grad_c = load_float(call.grad_y.row(token, stream), column) * silu_slope(c, fast_sigmoid(c));
        for (int tap = 0; tap < window.taps(); ++tap) {
          grad_filter[tap][j] += double{grad_c} * window.normed(tap, column);
          pending[tap][j] += grad_c * window.filter(tap, column);
        }
        store_float(call.grad_normed.row(token, stream), column, pending[0][j]);
      }
      std::ranges::rotate(pending, pending.begin() + 1);
      pending.back() = {};
    }
  }
  for (Index tap = 0; tap < call.taps; ++tap) {
    float* out = call.grad_filter + ((call.taps - 1 - tap) * extent.channels()) + (stream * extent.width) + first;
    for (int j = 0; j < columns; ++j) out[j] = static_cast<float>(grad_filter[tap][j]);
  }
}

void backward(const ConvGradientCall& call, const Target& /*target*/) {
  const Extent extent = call.extent;
  const Index bands = ceil_div(extent.width, kBandColumns);
  parallel_for(extent.streams * bands, extent.tokens * kBandColumns, [&](Index item) {
    const Index first = (item % bands) * kBandColumns;
    band_gradients(call, item / bands, first, static_cast<int>(lesser(extent.width - first, kBandColumns)));
  });
}

}  // namespace

const ConvKernels kConvCpu{forward, workspace_bytes, backward};

}  // namespace warpsmith::engram
