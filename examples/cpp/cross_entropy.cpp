// A loss and its gradient from C++. For a GPU, pass device memory, {DeviceType::kCuda, index} and a stream.

#include <cstdint>
#include <iostream>
#include <vector>
#include <warpsmith/warpsmith.hpp>

namespace ws = warpsmith;

int main() try {
  std::vector<float> logits{1, 1, 5, -5};
  std::vector<std::int64_t> target{0, -100};  // The second row is ignored.
  std::vector<float> totals(ws::kCrossEntropyTotals);
  std::vector<float> row_losses(2);
  std::vector<std::uint8_t> scratch(ws::kCrossEntropyWorkspaceBytes);
  float loss = 0;

  const ws::Device cpu;
  const ws::TensorView logit_view(logits.data(), ws::DType::kFloat32, cpu, {2, 2});
  const ws::TensorView workspace(scratch.data(), ws::DType::kUInt8, cpu, {ws::kCrossEntropyWorkspaceBytes});
  const ws::Labels labels{.target = {target.data(), ws::DType::kInt64, cpu, {2}},
                          .totals = {totals.data(), ws::DType::kFloat32, cpu, {ws::kCrossEntropyTotals}}};
  const ws::LossTerms rows{.loss = {row_losses.data(), ws::DType::kFloat32, cpu, {2}}};

  ws::cross_entropy_totals(labels, 2, workspace);
  // The gradient takes the place of the logits.
  ws::cross_entropy_rows({.logits = logit_view, .terms = rows, .gradient = {{.grad_logits = logit_view}}}, labels);
  ws::cross_entropy_reduce(rows, labels.totals, {.loss = {&loss, ws::DType::kFloat32, cpu, {}}}, workspace);

  std::cout << "loss " << loss << " on " << ws::last_backend("cross_entropy") << "\ngradient";
  for (const float value : logits) std::cout << ' ' << value;
  std::cout << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
