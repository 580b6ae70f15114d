#include "quantize/pack.h"

#include <cstring>
#include <numeric>

#include "ops/linear.h"

namespace skipstone {
namespace {

double square(double x) { return x * x; }

template <typename Word>
void transpose_strip(const Matrix& w, int strip, Word* out) {
  const auto* in =
      static_cast<const Word*>(w.data) + static_cast<size_t>(strip) * kLanes * w.columns;
  for (int lane = 0; lane < min_int(kLanes, w.rows - strip * kLanes); ++lane, in += w.columns) {
    for (int k = 0; k < w.columns; ++k) out[k * kLanes + lane] = in[k];
  }
}

}  // namespace

// Eight running sums, so that the compiler can use vectors without reordering anything.
double sum_of_squares(const float* x, int n) {
  double sums[8] = {};
  int i = 0;
  for (; i + 8 <= n; i += 8) {
    for (int j = 0; j < 8; ++j) sums[j] += square(x[i + j]);
  }
  for (; i < n; ++i) sums[0] += square(x[i]);
  return std::accumulate(sums, sums + 8, 0.0);
}

void Matrix::read_row(int row, float* out) const {
  const size_t start = static_cast<size_t>(row) * columns;
  const uint16_t* halves = static_cast<const uint16_t*>(data) + start;
  if (type == DType::kF32) {
    std::memcpy(out, static_cast<const float*>(data) + start, columns * sizeof(float));
  } else if (type == DType::kBF16) {
    for (int k = 0; k < columns; ++k) out[k] = from_bf16(halves[k]);
  } else {
    for (int k = 0; k < columns; ++k) out[k] = from_f16(halves[k]);
  }
}

void pack_floats(Runtime& runtime, const Matrix& w, StripPlacement placement, uint8_t* packed) {
  const ptrdiff_t strip_bytes = round_up(w.columns, kTile) * kLanes * size_of(w.type);
  runtime.pool.parallel_for(ceil_div(w.rows, kLanes), [&](int strip, int) {
    uint8_t* out = packed + placement.of(strip) * strip_bytes;
    if (w.type == DType::kF32)
      transpose_strip(w, strip, reinterpret_cast<float*>(out));
    else
      transpose_strip(w, strip, reinterpret_cast<uint16_t*>(out));
  });
}

void pack_q8(Runtime& runtime, const Matrix& w, const float* smoothing, StripPlacement placement,
             uint8_t* packed, float* scales) {
  const int depth = round_up(w.columns, kTile);
  const std::vector<float> rotation = rotation_table(depth);
  const RowTransform transform{w.columns, depth, -1.0f, smoothing, rotation.data()};
  runtime.parallel_for(ceil_div(w.rows, kLanes), 3 * depth, [&](int strip, float* row) {
    float *rotated = row + depth, *scratch = row + 2 * depth;
    auto* codes = reinterpret_cast<int8_t*>(scratch);
    for (int lane = 0; lane < min_int(kLanes, w.rows - strip * kLanes); ++lane) {
      const ptrdiff_t channel = placement.of(strip) * kLanes + lane;
      w.read_row(strip * kLanes + lane, row);
      runtime.kernels.transform_row(transform, row, scratch, rotated);
      scales[channel] = runtime.kernels.quantize_weights(rotated, depth, codes);
      uint8_t* out = packed + placement.of(strip) * kLanes * depth + lane * 4;
      for (int k = 0; k < depth; k += 4) {
        uint32_t word;
        std::memcpy(&word, codes + k, 4);
        word ^= 0x80808080;  // Adds the offset of 128 to each byte.
        std::memcpy(out + k * kLanes, &word, 4);
      }
    }
  });
}

void add_power(const Matrix& x, double* power) {
  std::vector<float> row(x.columns);
  for (int r = 0; r < x.rows; ++r) {
    x.read_row(r, row.data());
    const double squared_norm = sum_of_squares(row.data(), x.columns);
    if (squared_norm == 0) continue;
    const double factor = x.columns / squared_norm;
    for (int k = 0; k < x.columns; ++k) power[k] += square(row[k]) * factor;
  }
}

}  // namespace skipstone
