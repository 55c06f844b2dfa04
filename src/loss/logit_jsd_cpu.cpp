#include "core/parallel.hpp"
#include "loss/logit_jsd.hpp"
#include "norm/exp_sum_cpu.hpp"

namespace warpsmith {
namespace {

template <class T>
auto tempered_row(const LogitJsdCall& call, const Rows& logits, Index row) {
  return [&call, values = logits.row(row)](Index j) { return call.tempered(to_float(values.at<T>(j))); };
}

template <class T>
void summarise(const LogitJsdCall& call, Index index) {
  const Index width = call.inputs.own.width;
  const auto student = tempered_row<T>(call, call.inputs.own, index);
  const auto teacher = tempered_row<T>(call, call.inputs.other, index);
  const auto log_softmax = [&](const auto& logits) {
    const auto [max, sum] = RowExpSum::of(width, logits);
    return LogSoftmax{max, static_cast<float>(std::log(sum))};
  };
  LogitJsdRow row{log_softmax(student), log_softmax(teacher)};
  double loss = 0;
  double slopes = 0;
  with_jsd_measure(call.inputs.divergence.measure, [&](auto measure) {
    for (Index j = 0; j < width; ++j) {
      const DivergenceTerm term = call.term<T>(measure, row, student(j), teacher(j));
      loss += term.value;
      slopes += term.slope;
    }
  });
  row.slope_sum = static_cast<float>(slopes);
  call.statistics_of(index) = row;
  call.row_loss.at<float>(index) = call.inputs.mask.keeps(index) ? static_cast<float>(loss) : 0.0F;
}

template <class T>
void write_gradient(const LogitJsdCall& call, Index index) {
  const auto student = tempered_row<T>(call, call.inputs.own, index);
  const auto teacher = tempered_row<T>(call, call.inputs.other, index);
  const Vector out = call.grad_student.row(index);
  const LogitJsdRow row = call.statistics_of(index);
  const bool kept = call.inputs.mask.keeps(index);
  with_jsd_measure(call.inputs.divergence.measure, [&](auto measure) {
    for (Index j = 0; j < call.grad_student.width; ++j) {
      out.at<T>(j) =
          kept ? from_float<T>(call.factor() * call.gradient<T>(measure, row, student(j), teacher(j))) : T{};
    }
  });
}

// Writes whichever outputs the call has.
void step(const LogitJsdCall& call, const Target& /*target*/) {
  with_float_type(call.inputs.own.dtype, [&]<class T>(T) {
    parallel_for(call.inputs.own.count, call.inputs.own.width, [&](Index row) {
      if (call.row_loss) summarise<T>(call, row);
      if (call.grad_student) write_gradient<T>(call, row);
    });
  });
}

}  // namespace

const LogitJsdKernels kLogitJsdCpu{step, step};

}  // namespace warpsmith
