// RMS norm, smoothing and rotation of one row. Weights and activations go through the same
// orthogonal rotation, which keeps their product and spreads outliers over the whole row.
#include "kernels/hadamard.h"

namespace skipstone::SKIPSTONE_ISA {
namespace {

float inverse_rms(const float* x, const RowTransform& t) {
  F sums[4] = {splat(0), splat(0), splat(0), splat(0)};
  for (int i = 0; i < t.depth; i += kTile) {
    SKIPSTONE_UNROLL for (int j = 0; j < 4; ++j) {
      const F v = load(x + i + j * kLanes);
      sums[j] = fma(v, v, sums[j]);
    }
  }
  const float total = reduce_sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
  return 1.0f / __builtin_sqrtf(total / static_cast<float>(t.width) + t.norm_eps);
}

void hadamard(float* x, int depth) {
  for (float* p = x; p < x + depth; p += kTile) {
    F v[4];
    SKIPSTONE_UNROLL for (int j = 0; j < 4; ++j) { v[j] = hadamard_16(load(p + j * kLanes)); }
    store_hadamard_4(v[0], v[1], v[2], v[3], p, kLanes);
  }
  finish_hadamard(x, depth, kTile);
}

// out[block i] = sum over j of table[i][j] * x[block j], left to right.
void hartley(const float* x, int depth, const float* table, float* out) {
  const int width = hadamard_width(depth), blocks = depth / width;
  for_each_row_tile(blocks, [&]<int Rows>(int row, int) {
    constexpr int kWide = tile_width(Rows);
    for (int i = 0; i < width; i += kWide * kLanes) {
      F sums[Rows][kWide];
      for_each_cell<Rows, kWide>([&](int r, int c) { sums[r][c] = splat(0); });
      for (int j = 0; j < blocks; ++j) {
        for_each_cell<Rows, kWide>([&](int r, int c) {
          const F weight = splat(table[(row + r) * blocks + j]);
          sums[r][c] = fma(weight, load(x + j * width + i + c * kLanes), sums[r][c]);
        });
      }
      for_each_cell<Rows, kWide>(
          [&](int r, int c) { store(out + (row + r) * width + i + c * kLanes, sums[r][c]); });
    }
  });
}

}  // namespace

void transform_row(const RowTransform& t, const float* x, float* scratch, float* out) {
  float* row = t.rotation ? scratch : out;
  if (t.width < t.depth) {
    for (int i = 0; i < t.depth; ++i) row[i] = i < t.width ? x[i] : 0.0f;
    x = row;
  }
  const F factor = splat(t.norm_eps < 0 ? 1.0f : inverse_rms(x, t));
  const float* gain = t.gain;
  for (int i = 0, depth = t.depth; i < depth; i += kLanes) {
    F v = load(x + i) * factor;
    if (gain) v = v * load(gain + i);
    store(row + i, v);
  }
  if (t.rotation) {
    hadamard(row, t.depth);
    hartley(row, t.depth, t.rotation, out);
  }
}

}  // namespace skipstone::SKIPSTONE_ISA
