#include "quantize/quantized_rows.h"

#include <algorithm>
#include <cmath>

#include "kernels/low_bit.h"

namespace skipstone {
namespace {

// Four codes fill whole bytes in every type.
void write_row(DType type, const int8_t* codes, int depth, uint8_t* out) {
  const int bits = bits_of(type), offset = 1 << (bits - 1);
  for (int k = 0; k < depth; k += 4) {
    uint32_t word = 0;
    for (int i = 0; i < 4; ++i) {
      const int code = codes[k + i];
      const uint32_t stored = type == DType::kQ4 ? low_bit::kQ4Indexes[code] : code + offset;
      word |= stored << i * bits;
    }
    for (int i = 0; i < bits / 2; ++i) *out++ = static_cast<uint8_t>(word >> 8 * i);
  }
}

// A rotated row is close to Gaussian, so its RMS gives the best scale. The second bound keeps a row
// that is far from Gaussian from losing its largest weights.
float choose_scale(DType type, const float* row, int depth) {
  const float codes_per_rms = type == DType::kQ4 ? 23.2f : 9.6f;
  const float codes_per_absmax = type == DType::kQ4 ? 90.0f : 34.0f;
  float absmax[kLanes] = {};
  for (int k = 0; k < depth; k += kLanes) {
    for (int i = 0; i < kLanes; ++i) absmax[i] = std::max(absmax[i], std::abs(row[k + i]));
  }
  const auto rms = static_cast<float>(std::sqrt(sum_of_squares(row, depth) / depth));
  // The floor keeps the inverse of an all-zero row's scale finite.
  return std::max({rms / codes_per_rms,
                   *std::max_element(std::begin(absmax), std::end(absmax)) / codes_per_absmax,
                   0x1p-60f});
}

}  // namespace

void QuantizedRows::read_codes(int row, int8_t* codes) const {
  const int bits = bits_of(type), offset = 1 << (bits - 1);
  const uint8_t* in = data + row * row_bytes(type, depth);
  for (int k = 0; k < depth; k += 4) {
    uint32_t word = 0;
    for (int i = 0; i < bits / 2; ++i) word |= uint32_t{*in++} << 8 * i;
    for (int i = 0; i < 4; ++i) {
      const int stored = word >> i * bits & (2 * offset - 1);
      codes[k + i] =
          type == DType::kQ4 ? low_bit::kQ4Levels[stored] : static_cast<int8_t>(stored - offset);
    }
  }
}

void quantize_rows(Runtime& runtime, const Matrix& w, const float* smoothing, DType type,
                   const Gptq* gptq, uint8_t* out, float* scales) {
  const int depth = round_up(w.columns, kTile);
  const std::vector<float> rotation = rotation_table(depth);
  const RowTransform transform{w.columns, depth, kNoNorm, smoothing, rotation.data()};
  const Kernels& kernels = runtime.kernels;
  // One vector of padding between rows avoids cache set conflicts.
  const size_t stride = depth + kLanes, floats = kTile * stride;
  runtime.parallel_for(ceil_div(w.rows, kTile), 2 * floats, [&](int task, float* rows) {
    const int first = task * kTile, count = min_int(kTile, w.rows - first);
    float* tile = rows + floats;
    auto* codes = reinterpret_cast<int8_t*>(tile);
    const auto finish = [&](int r, const int8_t* row) {
      write_row(type, row, depth, out + (first + r) * row_bytes(type, depth));
    };
    for (int r = 0; r < count; ++r) {
      float *row = rows + r * stride, &scale = scales[first + r];
      w.read_row(first + r, tile);
      kernels.transform_row(transform, tile, tile + depth, row);
      if (type == DType::kQ8) {
        scale = kernels.quantize_weights(row, depth, codes);
        finish(r, codes);
        continue;
      }
      const float inverse = 1 / (scale = choose_scale(type, row, depth));
      for (int k = 0; k < depth; ++k) row[k] *= inverse;
    }
    if (type == DType::kQ8) return;

    for (int k = 0; k < depth; ++k) {
      for (int r = 0; r < kTile; ++r) tile[k * kTile + r] = r < count ? rows[r * stride + k] : 0;
    }
    if (gptq)
      gptq->quantize_tile(kernels, type, tile, rows);
    else
      round_to_codes(type, tile, depth * kTile);
    codes = reinterpret_cast<int8_t*>(rows);
    for (int k = 0; k < depth; ++k) {
      for (int r = 0; r < count; ++r) {
        codes[r * (depth + kVectorBytes) + k] = static_cast<int8_t>(tile[k * kTile + r]);
      }
    }
    for (int r = 0; r < count; ++r) finish(r, codes + r * (depth + kVectorBytes));
  });
}

void pack_quantized(Runtime& runtime, const QuantizedRows& w, StripPlacement placement,
                    uint8_t* packed) {
  runtime.parallel_for(ceil_div(w.rows, kLanes), w.depth / 4, [&](int strip, float* scratch) {
    auto* codes = reinterpret_cast<int8_t*>(scratch);
    uint8_t* out = packed + placement.of(strip) * strip_bytes(w.type, w.depth);
    for (int lane = 0; lane < min_int(kLanes, w.rows - strip * kLanes); ++lane) {
      w.read_codes(strip * kLanes + lane, codes);
      write_codes(w.type, codes, w.depth, lane, out);
    }
  });
}

Dequantizer::Dequantizer(const float* gain, int columns)
    : gain_(gain),
      columns_(columns),
      depth_(round_up(columns, kTile)),
      rotation_(rotation_table(depth_)) {}

// The rotation is its own inverse.
void Dequantizer::dequantize(const Kernels& kernels, const int8_t* codes, float scale,
                             float* scratch, float* out) const {
  for (int k = 0; k < depth_; ++k) scratch[k] = codes[k] * scale;
  kernels.transform_row({depth_, depth_, kNoNorm, nullptr, rotation_.data()}, scratch,
                        scratch + depth_, scratch);
  for (int k = 0; k < columns_; ++k) out[k] = scratch[k] * gain_[k];
}

void QuantizedEmbedding::read_row(const Kernels& kernels, int row, float factor, float* scratch,
                                  float* out) const {
  auto* codes = reinterpret_cast<int8_t*>(scratch + dequantizer.scratch_floats());
  const uint8_t* strip = packed + row / kLanes * strip_bytes(type, dequantizer.depth());
  read_codes(type, strip, dequantizer.depth(), row % kLanes, codes);
  dequantizer.dequantize(kernels, codes, scales[row] * factor, scratch, out);
}

}  // namespace skipstone
