// What every product does with one row of a finished tile.
#pragma once

#include "isa/vector.h"
#include "kernels/kernels.h"

namespace skipstone::SKIPSTONE_ISA {

SKIPSTONE_INLINE F silu(F x) {
  return x / (splat(1.0f) + exp2(min(x * splat(-kLog2E), splat(80.0f))));
}

// `v` holds the row's four strips.
SKIPSTONE_INLINE void finish_row(const Product& p, int tile, int row, F* v) {
  if (p.bias) {
    SKIPSTONE_UNROLL for (int c = 0; c < kTileStrips; ++c) {
      v[c] = v[c] + load(p.bias + tile * kTile + c * kLanes);
    }
  }
  if (p.epilogue == Epilogue::kGatedSilu) {
    float* y = p.y + row * p.y_stride + tile * (kTile / 2);
    store(y, silu(v[0]) * v[1]);
    store(y + kLanes, silu(v[2]) * v[3]);
    return;
  }
  float* y = p.y + row * p.y_stride + tile * kTile;
  SKIPSTONE_UNROLL for (int c = 0; c < kTileStrips; ++c, y += kLanes) {
    store(y, p.epilogue == Epilogue::kAdd ? load(y) + v[c] : v[c]);
  }
}

}  // namespace skipstone::SKIPSTONE_ISA
