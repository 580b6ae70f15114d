#include "quantize/pack.h"

#include <cstring>
#include <numeric>

#include "kernels/low_bit.h"
#include "runtime/exact_math.h"

namespace skipstone {
namespace {

template <typename Word>
void transpose_strip(const Matrix& w, int strip, Word* out) {
  const auto* in =
      static_cast<const Word*>(w.data) + static_cast<size_t>(strip) * kLanes * w.columns;
  for (int lane = 0; lane < min_int(kLanes, w.rows - strip * kLanes); ++lane, in += w.columns) {
    for (int k = 0; k < w.columns; ++k) out[k * kLanes + lane] = in[k];
  }
}

// One byte of a group's `j`th stored vector, which holds inputs that are 4 apart from `codes` on.
uint8_t encode_low_bit(DType type, const int8_t* codes, int j) {
  using low_bit::kQ4Indexes, low_bit::kQ6Offset;
  if (type == DType::kQ4) return kQ4Indexes[codes[8 * j]] | kQ4Indexes[codes[8 * j + 4]] << 4;
  return (codes[4 * j] + kQ6Offset) | ((codes[12] + kQ6Offset) >> 2 * j & 3) << 6;
}

// The code in a group's `vector`th vector, given its byte in the first stored one.
int decode(DType type, const uint8_t* bytes, int vector) {
  const auto at = [bytes](int j) { return bytes[j * kVectorBytes]; };
  if (type == DType::kQ8) return at(vector) - q8::kWeightOffset;
  if (type == DType::kQ4) return low_bit::kQ4Levels[at(vector / 2) >> vector % 2 * 4 & 15];
  if (vector < 3) return (at(vector) & 63) - low_bit::kQ6Offset;
  return (at(0) >> 6 | at(1) >> 6 << 2 | at(2) >> 6 << 4) - low_bit::kQ6Offset;
}

}  // namespace

// Eight running sums, so that the compiler can use vectors without reordering anything.
double sum_of_squares(const float* x, int n) {
  double sums[8] = {};
  int i = 0;
  for (; i + 8 <= n; i += 8) {
    for (int j = 0; j < 8; ++j) sums[j] += double{x[i + j]} * x[i + j];
  }
  for (; i < n; ++i) sums[0] += double{x[i]} * x[i];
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

std::vector<float> rotation_table(int depth) {
  const int blocks = depth / hadamard_width(depth);
  std::vector<float> waves(blocks), table(static_cast<size_t>(blocks) * blocks);
  for (int i = 0; i < blocks; ++i) {
    const auto [sin, cos] = exact::sincos(2 * std::numbers::pi * i / blocks);
    waves[i] = static_cast<float>((sin + cos) / std::sqrt(static_cast<double>(depth)));
  }
  for (int i = 0; i < blocks; ++i) {
    for (int j = 0; j < blocks; ++j) table[i * blocks + j] = waves[i * j % blocks];
  }
  return table;
}

void pack_floats(Runtime& runtime, const Matrix& w, StripPlacement placement, uint8_t* packed) {
  const int depth = round_up(w.columns, kTile);
  runtime.pool.parallel_for(ceil_div(w.rows, kLanes), [&](int strip, int) {
    uint8_t* out = packed + placement.of(strip) * strip_bytes(w.type, depth);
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
  const RowTransform transform{w.columns, depth, kNoNorm, smoothing, rotation.data()};
  runtime.parallel_for(ceil_div(w.rows, kLanes), 3 * depth, [&](int strip, float* row) {
    float *rotated = row + depth, *scratch = row + 2 * depth;
    auto* codes = reinterpret_cast<int8_t*>(scratch);
    uint8_t* out = packed + placement.of(strip) * strip_bytes(DType::kQ8, depth);
    for (int lane = 0; lane < min_int(kLanes, w.rows - strip * kLanes); ++lane) {
      const ptrdiff_t channel = placement.of(strip) * kLanes + lane;
      w.read_row(strip * kLanes + lane, row);
      runtime.kernels.transform_row(transform, row, scratch, rotated);
      scales[channel] = runtime.kernels.quantize_weights(rotated, depth, codes);
      write_codes(DType::kQ8, codes, depth, lane, out);
    }
  });
}

void write_codes(DType type, const int8_t* codes, int depth, int lane, uint8_t* strip) {
  uint8_t* out = strip + lane * 4;
  if (type == DType::kQ8) {
    for (int k = 0; k < depth; k += 4, out += kVectorBytes) {
      uint32_t word;
      std::memcpy(&word, codes + k, 4);
      word ^= 0x80808080;  // Adds the offset of 128 to each byte.
      std::memcpy(out, &word, 4);
    }
    return;
  }
  for (int k = 0; k < depth; k += q8::kGroup) {
    for (int j = 0; j < low_bit::group_bytes(type) / kVectorBytes; ++j, out += kVectorBytes) {
      for (int i = 0; i < 4; ++i) out[i] = encode_low_bit(type, codes + k + i, j);
    }
  }
}

void read_codes(DType type, const uint8_t* strip, int depth, int lane, int8_t* codes) {
  for (int k = 0; k < depth; k += q8::kGroup, strip += low_bit::group_bytes(type)) {
    for (int i = 0; i < q8::kGroup; ++i) {
      codes[k + i] = static_cast<int8_t>(decode(type, strip + lane * 4 + i % 4, i / 4));
    }
  }
}

}  // namespace skipstone
