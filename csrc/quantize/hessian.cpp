#include "quantize/hessian.h"

#include <algorithm>
#include <cmath>

#include "ops/linear.h"

namespace skipstone {
namespace {

// A band of channels over this many tokens stays in the second-level cache.
constexpr int kChunkTokens = 1024;

// Patternless, or the rotation would gather a channel's mean into one spike. It cancels in x^T x.
float random_sign(uint32_t token) {
  token *= 0x9E3779B9u;
  return (token ^ token >> 15) * 0x85EBCA6Bu >> 31 ? -1.0f : 1.0f;
}

// Writes the scaled rows from `first` on as the columns of `out`, which is [depth][tokens].
void transpose(Runtime& runtime, const Matrix& x, int first, int tokens, float* out) {
  runtime.parallel_for(tokens / kLanes, kLanes * x.columns, [&](int task, float* rows) {
    float factors[kLanes] = {};
    for (int lane = 0; lane < kLanes; ++lane) {
      const int token = first + task * kLanes + lane;
      float* row = rows + lane * x.columns;
      if (token < x.rows) x.read_row(token, row);
      const double squared_norm = token < x.rows ? sum_of_squares(row, x.columns) : 0;
      if (squared_norm > 0 && std::isfinite(squared_norm)) {
        const double factor = std::sqrt(x.columns / squared_norm) * random_sign(token);
        factors[lane] = static_cast<float>(std::clamp(factor, -0x1p100, 0x1p100));
      } else {
        std::fill_n(row, x.columns, 0.0f);
      }
    }
    float* column = out + task * kLanes;
    for (int k = 0; k < x.columns; ++k, column += tokens) {
      for (int lane = 0; lane < kLanes; ++lane) {
        column[lane] = rows[lane * x.columns + k] * factors[lane];
      }
    }
  });
}

}  // namespace

void add_hessian(Runtime& runtime, const Matrix& x, float* hessian) {
  if (x.rows == 0) return;
  const int depth = round_up(x.columns, kTile), bands = ceil_div(x.columns, kBandRows);
  const int tokens = min_int(kChunkTokens, round_up(x.rows, kTile));
  const MappedMemory channels(sizeof(float) * depth * tokens),
      packed(static_cast<size_t>(depth) * tokens);
  std::vector<float> scales(depth);
  const Linear layer({DType::kQ8, tokens, depth, packed.data(), scales.data(), nullptr, nullptr,
                      -1.0f, Epilogue::kAdd});
  const size_t row_floats = layer.prepared_floats();

  for (int first = 0; first < x.rows; first += tokens) {
    transpose(runtime, x, first, tokens, channels.data<float>());
    pack_q8(runtime, {DType::kF32, channels.data(), x.columns, tokens}, nullptr, {0, 1},
            packed.data(), scales.data());
    const size_t band_floats = kBandRows * row_floats;
    runtime.parallel_for(
        bands, band_floats + layer.scratch_floats(), [&](int band, float* prepared) {
          const ptrdiff_t top = band * kBandRows;
          const int rows = min_int(kBandRows, x.columns - band * kBandRows);
          float row_scales[kBandRows];
          for (int r = 0; r < rows; ++r) {
            row_scales[r] =
                layer.prepare(runtime.kernels, channels.data<float>() + (top + r) * tokens,
                              prepared + band_floats, prepared + r * row_floats);
          }
          for (int tile = 0; tile * kTile < top + rows; ++tile) {
            layer.multiply(runtime.kernels, prepared, row_scales, tile, 0, rows,
                           hessian + top * depth, depth);
          }
        });
  }
}

}  // namespace skipstone
