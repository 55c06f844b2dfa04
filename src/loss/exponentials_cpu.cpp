#include <algorithm>

#include "core/parallel.hpp"
#include "loss/exponentials.hpp"

namespace warpsmith {

void finish_exponentials_on_cpu(const ExponentialsCall& call, const Target& /*target*/) {
  const Index classes = call.loss.setting.classes;
  parallel_for(call.runs.count, call.runs.width, [&](Index index) {
    const ExponentialsRow row(call, index);
    float peak = row.picked();
    for (Index run = 0; run < row.run_count(); ++run) peak = fmaxf(peak, row.run_peak(run));
    double total = 0;
    for (Index run = 0; run < row.run_count(); ++run) {
      total += row.run_share(run, peak);
      const float factor = row.run_factor(run, peak);
      if (factor == 1 || call.is_cast()) continue;
      for (Index column = run * kRowDotColumns; column < std::min((run + 1) * kRowDotColumns, classes); ++column) {
        BFloat16& power = *row.power(column);
        power = from_float<BFloat16>(ExponentialsRow::rescaled(to_float(power), factor));
      }
    }
    if (call.is_cast()) {
      const ExponentialsRow::Gradient gradient = row.gradient(peak, static_cast<float>(total));
      for (Index run = 0; run < row.run_count(); ++run) row.finish_cast(run, peak, gradient);
    }
    row.finish(peak, static_cast<float>(total));
  });
}

}  // namespace warpsmith
