#include "quantize/hessian.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace skipstone {
namespace {

// A band of channels over this many tokens stays in the L2 cache.
constexpr int kChunkTokens = 1024;

// Stops the rotation from gathering a channel's mean into one spike. The signs cancel in x^T x.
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

void add_power(const Matrix& x, double* power) {
  std::vector<float> row(x.columns);
  for (int r = 0; r < x.rows; ++r) {
    x.read_row(r, row.data());
    const double squared_norm = sum_of_squares(row.data(), x.columns);
    if (squared_norm == 0) continue;
    const double factor = x.columns / squared_norm;
    for (int k = 0; k < x.columns; ++k) power[k] += double{row[k]} * row[k] * factor;
  }
}

void Observer::observe(const float* row) {
  add_power({DType::kF32, row, 1, width}, power.data());
  if (!record_rows) return;
  rows.resize(rows.size() + width);
  std::transform(row, row + width, rows.end() - width, [](float x) {
    return static_cast<uint16_t>((std::bit_cast<uint32_t>(x) + 0x8000u) >> 16);
  });
}

void add_hessian(Runtime& runtime, const Matrix& x, float* hessian) {
  if (x.rows == 0) return;
  const int depth = round_up(x.columns, kTile), bands = ceil_div(x.columns, kBandRows);
  const int tokens = min_int(kChunkTokens, round_up(x.rows, kTile));
  const MappedMemory channels(sizeof(float) * depth * tokens),
      packed(static_cast<size_t>(depth) * tokens);
  std::vector<float> scales(depth);
  const std::vector<float> rotation = rotation_table(tokens);
  const RowTransform transform{tokens, tokens, kNoNorm, nullptr, rotation.data()};
  const int x_bytes = q8::activation_bytes(tokens);
  const Kernels& kernels = runtime.kernels;

  for (int first = 0; first < x.rows; first += tokens) {
    transpose(runtime, x, first, tokens, channels.data<float>());
    pack_q8(runtime, {DType::kF32, channels.data(), x.columns, tokens}, nullptr, {0, 1},
            packed.data(), scales.data());
    runtime.parallel_for(bands, 2 * tokens + kBandRows * x_bytes / 4, [&](int band, float* row) {
      const ptrdiff_t top = band * kBandRows;
      const int rows = min_int(kBandRows, x.columns - band * kBandRows);
      auto* codes = reinterpret_cast<uint8_t*>(row + 2 * tokens);
      float x_scales[kBandRows];
      for (int r = 0; r < rows; ++r) {
        const float* channel = channels.data<float>() + (top + r) * tokens;
        kernels.transform_row(transform, channel, row + tokens, row);
        x_scales[r] = kernels.quantize_activations(row, tokens, codes + r * x_bytes);
      }
      const MatmulArgs args{
          DType::kQ8, packed.data(),  scales.data(),         nullptr, tokens, codes,
          x_scales,   Epilogue::kAdd, hessian + top * depth, depth};
      for (int t = 0; t * kTile < top + rows; ++t) kernels.matmul_quantized(args, t, 0, rows);
    });
  }
}

}  // namespace skipstone
