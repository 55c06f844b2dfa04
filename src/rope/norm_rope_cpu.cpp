#include <algorithm>
#include <array>

#include "core/parallel.hpp"
#include "formats/elements.hpp"
#include "norm/column_sum_cpu.hpp"
#include "rope/norm_rope.hpp"

namespace warpsmith {
namespace {

using Values = std::array<float, kWidestNormedHead>;
using ColumnSums = std::array<double, kWidestNormedHead>;

/// One head of one token. They are numbered by batch, then token, then head.
template <class T>
class Head {
 public:
  Head(const NormRopeCall& call, Index number)
      : call_(call),
        rounding_{call.options},
        width_(call.rope.head_width),
        head_(number % call.rope.q.heads),
        token_(number / call.rope.q.heads % call.rope.tokens),
        batch_(number / call.rope.q.heads / call.rope.tokens),
        normalised_(load(call.rope.q.in)) {
    rstd_ = rounding_.rstd(mean_product(normalised_, normalised_));
    for (Index j = 0; j < width_; ++j) normalised_[j] *= rstd_;
  }

  void forward() const {
    Values y{};
    for (Index j = 0; j < width_; ++j) y[j] = round_to<T>(rounding_.weighed(normalised_[j]) * gain(j));
    store(turned(y));
  }

  void backward(ColumnSums& sums) const {
    Values gradient = turned(load(call_.grad_y));
    for (Index j = 0; j < width_; ++j) {
      sums[j] += static_cast<double>(gradient[j]) * rounding_.weighed(normalised_[j]);
      gradient[j] *= gain(j);
    }
    const float projection = mean_product(gradient, normalised_);
    for (Index j = 0; j < width_; ++j) gradient[j] = rstd_ * (gradient[j] - (normalised_[j] * projection));
    store(gradient);
  }

 private:
  [[nodiscard]] float gain(Index column) const { return rounding_.gain(load_float(call_.weight, column)); }

  [[nodiscard]] float mean_product(const Values& a, const Values& b) const {
    double sum = 0;
    for (Index j = 0; j < width_; ++j) sum += static_cast<double>(a[j]) * b[j];
    return static_cast<float>(sum / static_cast<double>(width_));
  }

  [[nodiscard]] Values load(const HeadTensor& tensor) const {
    const Vector head = tensor.head(batch_, head_, token_);
    Values values{};
    for (Index j = 0; j < width_; ++j) values[j] = to_float(head.at<T>(j));
    return values;
  }

  void store(const Values& values) const {
    const Vector head = call_.rope.q.out.head(batch_, head_, token_);
    for (Index j = 0; j < width_; ++j) head.at<T>(j) = from_float<T>(values[j]);
  }

  [[nodiscard]] Values turned(const Values& values) const {
    const RopeCall& rope = call_.rope;
    const Vector cos = rope.cos.head(batch_, 0, token_);
    const Vector sin = rope.sin.head(batch_, 0, token_);
    Values result = values;
    for (Index i = 0, j = rope.pairs; i < rope.pairs; ++i, ++j) {
      const float sine = rope.direction * load_float(sin, i);
      result[i] = round_to<T>(turn(values[i], values[j], load_float(cos, i), -sine));
      result[j] = round_to<T>(turn(values[j], values[i], load_float(cos, i), sine));
    }
    return result;
  }

  const NormRopeCall& call_;
  RmsNormRounding<T> rounding_;
  Index width_;
  Index head_;
  Index token_;
  Index batch_;
  Values normalised_;
  float rstd_;
};

Index head_count(const RopeCall& rope) { return rope.batches * rope.tokens * rope.q.heads; }

void forward(const NormRopeCall& call, const Target& /*target*/) {
  with_float_type(call.rope.q.in.dtype, [&]<class T>(T) {
    parallel_for(head_count(call.rope), call.rope.head_width, [&](Index head) { Head<T>(call, head).forward(); });
  });
}

void backward(const NormRopeCall& call, const Target& /*target*/) {
  const Index heads = head_count(call.rope);
  const Index width = call.rope.head_width;
  const Index each = std::max<Index>(ceil_div(heads, kMostNormRopeParts), 64);
  const Rows parts{.count = ceil_div(heads, each), .width = width};
  with_float_type(call.rope.q.in.dtype, [&]<class T>(T) {
    parallel_for(parts.count, each * width, [&](Index part) {
      ColumnSums sums{};
      for (Index head = part * each; head < std::min((part + 1) * each, heads); ++head) {
        Head<T>(call, head).backward(sums);
      }
      for (Index j = 0; j < width; ++j) call.partial_sums[(part * width) + j] = static_cast<float>(sums[j]);
    });
  });
  if (!call.grad_weight) return;
  sum_columns(parts, call.grad_weight,
              [&](Index part) { return [sums = call.partial_sums + (part * width)](Index j) { return sums[j]; }; });
}

}  // namespace

const NormRopeKernels kNormRopeCpu{forward, backward};

}  // namespace warpsmith
