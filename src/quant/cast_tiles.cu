// Casts a staged tile in three steps, whatever the blocks' shape: the amax of each run goes into a table, each
// block turns its entries into a scale and leaves its multiplier there, and the runs are encoded.
//
// The table's runs lie along the blocks. Those are the runs that are stored, except where a block is one step wide,
// so that a stored run goes *across* 16 blocks.

#include "quant/cast_kernels.hpp"
#include "quant/tile_kernel.cuh"

namespace warpsmith::quant {
namespace {

template <class T>
class TileCast {
 public:
  static constexpr bool kBackwards = false;

  __device__ __forceinline__ TileCast(const CastCall& call, const Encoded& out, const StagedTile<T>& tile,
                                      RunTable& table)
      : call_(call), out_(out), tile_(tile), table_(table), across_(out.block.step_shift == 0), part_(tile, out) {}

  __device__ __forceinline__ void run() const {
    if (out_.nan_spoils_block()) {
      tile_.template find_amaxes<true>(out_.transposed != across_, table_);
    } else {
      tile_.template find_amaxes<false>(out_.transposed != across_, table_);
    }
    __syncthreads();
    const int beside_shift = across_ ? out_.shared.step_shift : out_.shared.line_shift;
    if (beside_shift > 0) table_.share_among(1 << beside_shift);
    settle_scales();
    if (out_.data == nullptr) return;
    __syncthreads();
    if (across_) {
      const auto* entries = reinterpret_cast<const float*>(&table_.at[warp_index()][ThreadRuns::step()]);
      const Floats<kRun> multipliers = Packet<float, kRun>::load(entries).floats();
      encode([&](int /*index*/) { return multipliers; });
    } else {
      encode([&](int index) { return float_of(table_.of_thread(index)); });
    }
  }

 private:
  /// Each thread takes the same block of a few of the table's lines.
  __device__ __forceinline__ void settle_scales() const {
    const Side along = across_ ? part_.lines : part_.steps;
    const Side beside = across_ ? part_.steps : part_.lines;
    const GridAxis& along_axis = across_ ? out_.grid.rows : out_.grid.columns;
    const GridAxis& beside_axis = across_ ? out_.grid.columns : out_.grid.rows;
    const int along_shift = across_ ? out_.block.line_shift : out_.block.step_shift;
    const int beside_shift = across_ ? 0 : out_.block.line_shift;

    const int runs = 1 << (along_shift - kRunShift);
    const int first_run = static_cast<int>(threadIdx.x * runs % kTileRuns);
    const int first_step = first_run * kRun;
    const Index along_offset = along_axis.offset((along.first + first_step) >> along_shift);
    const int live_lines = first_step < along.live ? beside.live : 0;
#pragma unroll 1
    for (int line = static_cast<int>(threadIdx.x * runs / kTileRuns); line < kTileSide; line += runs * kWarpSize) {
      float multiplier = 0.0F;
      if (line < live_lines) {
        unsigned amax = 0;
#pragma unroll 1
        for (int run = first_run; run < first_run + runs; ++run) amax = max(amax, table_.at[run][line]);
        const Index offset = along_offset + beside_axis.offset((beside.first + line) >> beside_shift);
        multiplier = out_.settle(out_.scaling, call_.given_scales, float_of(amax), offset,
                                 (line & ((1 << beside_shift) - 1)) == 0);
      }
#pragma unroll 1
      for (int run = first_run; run < first_run + runs; ++run) table_.at[run][line] = bits_of(multiplier);
    }
  }

  template <class Multipliers>
  __device__ __forceinline__ void encode(const Multipliers& multipliers_of) const {
    with_codec(out_.element, [&](auto codec) {
      auto bytes = run_bytes<kRun>(codec, out_, part_.line(0), part_.step());
#pragma unroll 1
      for (int i = 0; i < part_.live_runs(); ++i, bytes.advance(ThreadRuns::kLines * out_.pitch)) {
        bytes.store(encode_run<kRun>(codec, out_, part_.step(), tile_.run(out_.transposed, i), multipliers_of(i)));
      }
    });
  }

  const CastCall& call_;
  const Encoded& out_;
  const StagedTile<T>& tile_;
  RunTable& table_;
  bool across_;
  TilePart part_;
};

}  // namespace

void cast_tiles(const CastCall& call, const Target& target) {
  if (call.source.rounds && call.source.floats.dtype == DType::kBFloat16) {
    CastCall unrounded = call;  // Staging does the rounding.
    unrounded.source.rounds = false;
    launch_staged<RoundedSwigluStaging, TileCast>(unrounded, target);
  } else {
    launch_tiles<TileCast>(call, target);
  }
}

}  // namespace warpsmith::quant
