// The product of a LoRA adapter's thin matrices: x A^T, and then that times B^T.
//
// Layout: a strip is [depth][16] weights in f32 or f16, with an output in each lane. Unlike a
// matmul's, its depth is any number, and each strip reads its own columns of x. So one call serves
// a tile whose strips belong to different projections, with different ranks.
//
// Order: each output is summed left to right in its own lane, from zero. So neither the other rows
// nor the instruction set changes a bit.
#pragma once

#include "kernels/dtype.h"

namespace skipstone {

struct LowRankStrip {
  const uint8_t* weights = nullptr;
  int column = 0;   // The first of x that it reads.
  int depth = 0;    // With 0, its outputs are zero.
  float scale = 1;  // Multiplies its sums.
};

struct LowRankArgs {
  DType type;
  const LowRankStrip* strips;
  int strip_count;
  const float* x;
  ptrdiff_t x_stride;
  int rows;
  float* y;  // [rows][16 * strip_count]
  ptrdiff_t y_stride;
};

}  // namespace skipstone
