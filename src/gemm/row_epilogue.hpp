#pragma once

// Every epilogue, for the cpu and cuda backends: an element at a time in any layout, or eight at a time.

#include "activation/glu.hpp"
#include "formats/aligned_array.hpp"
#include "formats/elements.hpp"
#include "formats/powers.hpp"
#include "gemm/gemm.hpp"

namespace warpsmith {

inline constexpr int kWideEpilogue = 8;

/// Whether RowEpilogue<kWideEpilogue> takes a call: its tensors' rows are whole, aligned 16-byte pieces.
inline bool suits_wide_epilogue(const GemmCall& call) {
  bool suits = call.stores() || call.gates();
  for (const Matrices& m : {call.out, call.bias, call.residual, call.preactivation, call.grad_preactivation}) {
    const bool in_pieces = (m.columns | m.row_stride | m.group_stride) % kWideEpilogue == 0;
    suits =
        suits && (!m || (in_pieces && m.column_stride == 1 && reinterpret_cast<std::uintptr_t>(m.data) % 16 == 0));
  }
  return suits;
}

/// Finishes one row of a tile from its FP32 sums. `lanes` threads share the row, each `Width` columns at a time.
template <int Width = 1>
class RowEpilogue {
 public:
  static constexpr int kColumns = 2 * kPanel;
  static_assert(kColumns == kRowDotColumns);

  using Values = Floats<Width>;

  template <class T>
  WS_HOST_DEVICE static Values widened(const T* first) {
    if constexpr (Width == 1) return {to_float(*first)};
    const auto piece = *reinterpret_cast<const AlignedArray<T, Width>*>(first);
    Values values;
    for_each([&](int i) { values[i] = to_float(piece[i]); });
    return values;
  }

  WS_HOST_DEVICE RowEpilogue(const GemmCall& call, const Tile& tile, int m, const float* sums)
      : call_(call),
        tile_(tile),
        sums_(sums),
        row_((call.sums_rows ? 0 : tile.start) + tile.row + m),
        live_(tile.row + m < tile.live),
        adds_residual_(static_cast<bool>(call.residual)),
        alpha_(live_ ? call.alpha.of(tile.group) : 1.0F) {}

  /// Returns this lane's share of the row's dot product or sum, for store_dot.
  [[nodiscard]] WS_HOST_DEVICE float finish(int lane, int lanes) const {
    const int columns = call_.epilogue == Epilogue::kGlu ? lesser(kPanel, call_.out.columns - (tile_.column / 2))
                                                         : lesser(kColumns, call_.b.columns - tile_.column);
    const float shift = Width == 1 && call_.epilogue == Epilogue::kExponentials ? run_shift(columns) : 0.0F;
    float dot = 0;
    for (int n = lane * Width; n < columns; n += lanes * Width) {
      switch (call_.epilogue) {
        case Epilogue::kStore:
        case Epilogue::kAccumulate:
          store_or_add(widened(sums_ + n), n);
          break;
        case Epilogue::kScatter:
          if constexpr (Width == 1) scatter(n);
          break;
        case Epilogue::kGlu:
          glu(n);
          break;
        case Epilogue::kGluBackward:
          dot += glu_backward(n);
          break;
        case Epilogue::kExponentials:
          if constexpr (Width == 1) dot += exponential(n, shift);
          break;
      }
    }
    return dot;
  }

  /// kStore or kAccumulate, for the sums from the tile's column `n` on.
  WS_HOST_DEVICE void store_or_add(const Values& sums, int n = 0) const {
    const Vector out = out_row();
    Values values = value(sums, n);
    if (call_.epilogue == Epilogue::kAccumulate) {
      const Values before = load(out, tile_.column + n);
      values = rounded(values);
      for_each([&](int i) { values[i] += before[i]; });
    }
    store(out, tile_.column + n, values);
  }

  WS_HOST_DEVICE void store_dot(float dot) const {
    if (call_.row_dots) *call_.row_dots.at<float>(row_, tile_.column / kRowDotColumns) = dot;
  }

 private:
  struct GateUp {
    Values gate{};
    Values up{};
  };

  template <class Body>
  WS_HOST_DEVICE static void for_each(const Body& body) {
#pragma unroll
    for (int i = 0; i < Width; ++i) body(i);
  }

  WS_HOST_DEVICE static Values load(const Vector& row, int column) {
    if constexpr (Width == 1) return {load_float(row, column)};
    Values values;
    with_float_type(row.dtype, [&]<class T>(T) { values = widened(static_cast<const T*>(row.data) + column); });
    return values;
  }

  WS_HOST_DEVICE static void store(const Vector& row, int column, const Values& values) {
    if constexpr (Width == 1) return store_float(row, column, values[0]);
    with_float_type(row.dtype, [&]<class T>(T) {
      AlignedArray<T, Width> piece;
      for_each([&](int i) { piece[i] = from_float<T>(values[i]); });
      *reinterpret_cast<AlignedArray<T, Width>*>(static_cast<T*>(row.data) + column) = piece;
    });
  }

  [[nodiscard]] WS_HOST_DEVICE float dead_value() const { return tile_.poisoned ? NAN : 0.0F; }

  [[nodiscard]] WS_HOST_DEVICE Values value(int n) const { return value(widened(sums_ + n), n); }

  [[nodiscard]] WS_HOST_DEVICE Values value(const Values& sums, int n) const {
    Values values;
    const auto add = [&](const Vector& row) {
      const Values addend = load(row, call_.source(tile_.column + n).first);
      for_each([&](int i) { values[i] += addend[i]; });
    };
    for_each([&](int i) { values[i] = live_ ? alpha_ * sums[i] : dead_value(); });
    if (live_ && call_.bias) add(call_.bias.row(tile_.group));
    if (adds_residual_) add(call_.residual.row(row_));
    return values;
  }

  /// As the results' dtype would hold it.
  [[nodiscard]] WS_HOST_DEVICE Values rounded(Values values) const {
    with_float_type(call_.out.dtype,
                    [&]<class T>(T) { for_each([&](int i) { values[i] = round_to<T>(values[i]); }); });
    return values;
  }

  [[nodiscard]] WS_HOST_DEVICE Vector out_row() const {
    Matrices out = call_.out;
    if (call_.out_pointers) out.data = call_.out_pointers.at<void*>(tile_.group);
    return out.row(row_, tile_.group);
  }

  WS_HOST_DEVICE void scatter(int n) const {
    const int target = call_.targets.at<std::int32_t>(row_);
    if (target < 0 || target >= call_.out.rows) return;
    add_float(call_.out.row(target), tile_.column + n, value(n)[0] * load_float_or(call_.row_scale, row_, 1.0F));
  }

  /// The gate and up of `column` on, from `read(first column)`. Unless they alternate, up starts at `half`.
  template <class Read>
  [[nodiscard]] WS_HOST_DEVICE GateUp read_pairs(int column, int half, const Read& read) const {
    const bool alternate = call_.glu.interleaved;
    const Values first = read(alternate ? 2 * column : column);
    const Values second = read(alternate ? (2 * column) + Width : half + column);
    GateUp pairs{first, second};
    const auto at = [&](int i) { return i < Width ? first[i % Width] : second[i % Width]; };
    if (alternate) for_each([&](int i) { pairs.gate[i] = at(2 * i), pairs.up[i] = at((2 * i) + 1); });
    return pairs;
  }

  WS_HOST_DEVICE void store_pairs(const Vector& row, int column, const GateUp& pairs) const {
    const bool alternate = call_.glu.interleaved;
    Values first = pairs.gate;
    Values second = pairs.up;
    const auto at = [&](int i) { return i % 2 == 0 ? pairs.gate[i / 2] : pairs.up[i / 2]; };
    if (alternate) for_each([&](int i) { first[i] = at(i), second[i] = at(Width + i); });
    store(row, alternate ? 2 * column : column, first);
    store(row, alternate ? (2 * column) + Width : call_.out.columns + column, second);
  }

  WS_HOST_DEVICE void glu(int n) const {
    const GateUp pairs = read_pairs(n, kPanel, [&](int first) { return rounded(value(first)); });
    const int column = (tile_.column / 2) + n;
    Values y;
    for_each([&](int i) { y[i] = GluElement<GluForm::kAny>(pairs.gate[i], pairs.up[i], call_.glu).y(); });
    store(call_.out.row(row_), column, y);
    if (call_.preactivation) store_pairs(call_.preactivation.row(row_), column, pairs);
  }

  [[nodiscard]] WS_HOST_DEVICE float glu_backward(int n) const {
    const int column = tile_.column + n;
    const auto saved = [&](int first) { return load(call_.preactivation.row(row_), first); };
    GateUp pairs = live_ ? read_pairs(column, call_.out.columns, saved) : GateUp{};
    const float scale = live_ ? load_float_or(call_.row_scale, row_, 1.0F) : dead_value();
    const Values grad_y = rounded(value(n));
    Values y;
    float dot = 0;
    for_each([&](int i) {
      const GluElement<GluForm::kAny> element(pairs.gate[i], pairs.up[i], call_.glu);
      pairs.gate[i] = element.grad_gate(scale * grad_y[i]);
      pairs.up[i] = element.grad_up(scale * grad_y[i]);
      y[i] = scale * element.y();
      dot += grad_y[i] * element.y();
    });
    store_pairs(call_.grad_preactivation.row(row_), column, pairs);
    store(call_.out.row(row_), column, y);
    return dot;
  }

  [[nodiscard]] WS_HOST_DEVICE float run_shift(int columns) const {
    const int target = call_.target_column(row_) - tile_.column;
    float highest = -INFINITY;
    for (int n = 0; n < columns; ++n) highest = n == target ? highest : fmaxf(highest, sums_[n]);
    return shift_for(binary_exponent(highest));
  }

  [[nodiscard]] WS_HOST_DEVICE float exponential(int n, float shift) const {
    const int column = tile_.column + n;
    const bool is_target = column == call_.target_column(row_);
    const float power = is_target ? 0.0F : shifted_power(sums_[n], shift);
    if (is_target) call_.picked.at<float>(row_) = binary_exponent(sums_[n]);
    if (n == 0) *call_.shifts.at<float>(row_, column / kColumns) = shift;
    store_float(call_.out.row(row_), column, power);
    return power;
  }

  /// Atomic on a GPU.
  WS_HOST_DEVICE static void add_float(const Vector& vector, Index index, float addend) {
#ifdef __CUDA_ARCH__
    if (vector.dtype == DType::kFloat32) {
      atomicAdd(&vector.at<float>(index), addend);
    } else if (vector.dtype == DType::kBFloat16) {
      atomicAdd(&vector.at<__nv_bfloat16>(index), __float2bfloat16_rn(addend));
    } else {
      atomicAdd(&vector.at<__half>(index), __float2half_rn(addend));
    }
#else
    store_float(vector, index, load_float(vector, index) + round_to(vector.dtype, addend));
#endif
  }

  const GemmCall& call_;
  const Tile& tile_;
  const float* sums_;
  int row_;
  bool live_;
  bool adds_residual_;
  float alpha_;
};

}  // namespace warpsmith
