#include <limits>

#include "core/parallel.hpp"
#include "loss/cross_entropy.hpp"
#include "loss/exponentials.hpp"
#include "loss/total_cpu.hpp"

namespace warpsmith {
namespace {

template <class Call>
void total(const Call& call, const Target& /*target*/) {
  total_on_cpu(call);
}

template <class T>
RowSummary summarise(const CrossEntropyCall& call, Index row, Index target) {
  const LossSetting& setting = call.setting;
  const Vector logits = call.logits.row(row);
  const auto z = [&](Index j) { return setting.cap(to_float(logits.at<T>(j))); };
  RowSummary summary{.max = std::numeric_limits<float>::lowest()};
  for (Index j = 0; j < setting.classes; ++j) {
    if (const float value = z(j); value > summary.max) {
      summary.max = value;
      summary.argmax = j;
    }
  }
  double sum = 0;
  double spread = 0;
  for (Index j = 0; j < setting.classes; ++j) {
    const float below = z(j) - summary.max;
    sum += std::exp(below);
    if (setting.smoothing > 0) spread -= static_cast<double>(setting.weight_of(j)) * below;
  }
  summary.sum = static_cast<float>(sum);
  summary.spread = static_cast<float>(spread);
  summary.picked = call.picked(row, target);
  return summary;
}

template <class T>
void write_gradient(const CrossEntropyCall& call, Index row, const RowLabel& label, const RowSummary& summary) {
  const Index target = label.target;
  const LossSetting& setting = call.setting;
  const Vector logits = call.logits.row(row);
  const Vector out = call.grad_logits.row(row);
  if (target == setting.ignore_index) {
    for (Index j = 0; j < setting.classes; ++j) out.at<T>(j) = T{};
    return;
  }
  const RowGradient gradient = RowLoss(setting, label, summary).gradient(load_float_or(call.upstream, row, 1));
  for (Index j = 0; j < setting.classes; ++j) {
    const float z = setting.cap(to_float(logits.at<T>(j)));
    float value = gradient.probability * std::exp(z - gradient.max);
    if (j == target) value -= gradient.picked;
    if (setting.smoothing > 0) value -= gradient.smoothing * setting.weight_of(j);
    if (setting.softcap > 0) value *= setting.cap_slope(z);
    out.at<T>(j) = from_float<T>(value);
  }
}

void forward(const CrossEntropyCall& call, const Target& /*target*/) {
  with_float_type(call.logits.dtype, [&]<class T>(T) {
    parallel_for(call.logits.count, call.logits.width, [&](Index row) {
      const RowLabel label = call.setting.label(row);
      const RowSummary summary = summarise<T>(call, row, label.target);
      call.write_row(row, label, summary);
      if (call.grad_logits) write_gradient<T>(call, row, label, summary);
    });
  });
}

void backward(const CrossEntropyCall& call, const Target& /*target*/) {
  with_float_type(call.logits.dtype, [&]<class T>(T) {
    parallel_for(call.logits.count, call.logits.width, [&](Index row) {
      const RowLabel label = call.setting.label(row);
      write_gradient<T>(call, row, label, call.saved_summary(row, label.target));
    });
  });
}

}  // namespace

const CrossEntropyKernels kCrossEntropyCpu{total<TotalsCall>, forward, total<ReduceCall>, backward,
                                           finish_exponentials_on_cpu};

}  // namespace warpsmith
