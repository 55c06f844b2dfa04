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
      if (factor == 1) continue;
      if (call.cast.data != nullptr) {
        row.rescale_cast(run, factor);
        continue;
      }
      for (Index column = run * kRowDotColumns; column < std::min((run + 1) * kRowDotColumns, classes); ++column) {
        BFloat16& power = *row.power(column);
        power = from_float<BFloat16>(ExponentialsRow::rescaled(to_float(power), factor));
      }
    }
    row.finish(peak, static_cast<float>(total));
  });
}

}  // namespace warpsmith
