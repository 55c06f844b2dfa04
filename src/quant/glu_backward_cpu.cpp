#include <algorithm>
#include <vector>

#include "quant/blocks_cpu.hpp"
#include "quant/glu_backward.hpp"

namespace warpsmith::quant {
namespace {

// Fills a row of [grad_gate | grad_up | scaled_y].
void backward_row(const GluBackwardCall& call, Index row, const Matrix& results) {
  const Encoded& x = call.preactivation;
  const Index width = call.grad_y.columns;
  const float scale = load_float_or(call.row_scale, row, 1.0F);
  const auto run_at = [&](Index step) { return CodedRun<kRun>::load(x, row, step).values(x, row, step); };
  for (Index block = 0; block < width / kWidestBlock; ++block) {
    double dot = 0;
    for (Index step = block * kWidestBlock; step < (block + 1) * kWidestBlock; step += kRun) {
      const Floats<kRun> gate = run_at(step);
      const Floats<kRun> up = run_at(width + step);
      for (int i = 0; i < kRun; ++i) {
        const GluElement<GluForm::kAny> element(gate[i], up[i], call.glu);
        const float grad_y = call.grad_y.number(row, step + i);
        results.set_number(row, step + i, element.grad_gate(scale * grad_y));
        results.set_number(row, width + step + i, element.grad_up(scale * grad_y));
        results.set_number(row, (2 * width) + step + i, scale * element.y());
        dot += static_cast<double>(grad_y) * element.y();
      }
    }
    if (call.row_dots) call.row_dots.at<float>(row, block) = static_cast<float>(dot);
  }
}

void cast_from(const Matrix& results, Index first_column, const Encoded& out) {
  if (out.data == nullptr) return;
  run_pass(Clearing(out));
  CpuCast(out, false, {}, [&](Index line, Index step) {
    return one_by_one<float, kRun>([&](int i) {
      if (step + i >= out.steps) return 0.0F;
      return out.transposed ? results.number(step + i, first_column + line)
                            : results.number(line, first_column + step + i);
    });
  }).run();
}

void copy_from(const Matrix& results, Index first_column, const Matrix& out) {
  for (Index row = 0; out && row < out.rows; ++row) {
    std::copy_n(&results.at<BFloat16>(row, first_column), out.columns, &out.at<BFloat16>(row, 0));
  }
}

void backward(const GluBackwardCall& call, const Target& /*target*/) {
  const Index rows = call.grad_y.rows;
  const Index width = call.grad_y.columns;
  std::vector<BFloat16> memory(rows * 3 * width);
  const Matrix results{memory.data(), rows, 3 * width, 3 * width, 1, DType::kBFloat16};
  parallel_for(rows, results.columns, [&](Index row) { backward_row(call, row, results); });
  cast_from(results, 0, call.grad_rowwise);
  cast_from(results, 0, call.grad_columnwise);
  cast_from(results, 2 * width, call.scaled_y);
  copy_from(results, 0, call.grad_floats);
  copy_from(results, 2 * width, call.scaled_y_floats);
}

}  // namespace

const GluBackwardKernels kGluBackwardCpu{backward};

}  // namespace warpsmith::quant
