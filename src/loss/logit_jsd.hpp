#pragma once

// What the backends of linear_jsd's steps receive, and the arithmetic that they share.

#include "loss/divergence.hpp"

namespace warpsmith {

/// Turns a row's tempered logits into log-probabilities. The maximum is kept apart from the sum, so that logits
/// far from 0 lose no precision.
struct LogSoftmax {
  float max = 0;
  float log_sum = 0;

  WS_HOST_DEVICE float operator()(float tempered) const { return (tempered - max) - log_sum; }
};

/// A row of the `statistics` tensor.
struct LogitJsdRow {
  LogSoftmax student;
  LogSoftmax teacher;
  float slope_sum = 0;
};
static_assert(sizeof(LogitJsdRow) == kLogitJsdStatistics * sizeof(float));

struct LogitJsdCall {
  DivergenceInputs inputs;  ///< The student's logits are `own`.
  float inverse_temperature = 1;
  Rows statistics;
  Vector row_loss;
  const float* upstream = nullptr;
  Rows grad_student;

  [[nodiscard]] WS_HOST_DEVICE LogitJsdRow& statistics_of(Index row) const {
    return *reinterpret_cast<LogitJsdRow*>(static_cast<float*>(statistics.data) + (row * statistics.row_stride));
  }

  /// Never fused into a subtraction, so that every pass sees the value whose maximum was taken.
  [[nodiscard]] WS_HOST_DEVICE float tempered(float logit) const {
#ifdef __CUDA_ARCH__
    return __fmul_rn(logit, inverse_temperature);
#else
    return logit * inverse_temperature;
#endif
  }

  [[nodiscard]] WS_HOST_DEVICE float factor() const {
    return upstream == nullptr ? inverse_temperature : *upstream * inverse_temperature;
  }

  /// These two take tempered logits.
  template <class T, class Tag>
  [[nodiscard]] WS_HOST_DEVICE DivergenceTerm term(Tag measure, const LogitJsdRow& row, float student,
                                                   float teacher) const {
    return inputs.divergence.term<T>(measure, row.student(student), row.teacher(teacher));
  }

  /// Still to be multiplied by factor().
  template <class T, class Tag>
  [[nodiscard]] WS_HOST_DEVICE float gradient(Tag measure, const LogitJsdRow& row, float student,
                                              float teacher) const {
    return term<T>(measure, row, student, teacher).slope - (exp_for<T>(row.student(student)) * row.slope_sum);
  }
};

struct LogitJsdKernels {
  void (*rows)(const LogitJsdCall&, const Target&);
  void (*columns)(const LogitJsdCall&, const Target&);
};

extern const LogitJsdKernels kLogitJsdCpu;
extern const LogitJsdKernels kLogitJsdCuda;
extern const LogitJsdKernels kLogitJsdSm90;

}  // namespace warpsmith
