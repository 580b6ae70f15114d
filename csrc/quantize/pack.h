// Packs a checkpoint's weight matrices into the strips that the matmul kernels read.
#pragma once

#include "runtime/runtime.h"

namespace skipstone {

// A row-major matrix of floats in any stored precision.
struct Matrix {
  DType type;
  const void* data;
  int rows, columns;

  void read_row(int row, float* out) const;
};

// Sums in the same order on every machine.
double sum_of_squares(const float* x, int n);

// The Hartley matrix for `RowTransform::rotation`, scaled so that the whole rotation is orthogonal.
std::vector<float> rotation_table(int depth);

// Where a matrix's strips go in a fused matrix, such as QKV: at `first`, then every `step`th.
struct StripPlacement {
  int first, step;
  ptrdiff_t of(int strip) const { return first + static_cast<ptrdiff_t>(strip) * step; }
};

// Copies `w` into zeroed strips of the same precision.
void pack_floats(Runtime& runtime, const Matrix& w, StripPlacement placement, uint8_t* packed);

// Multiplies the columns of `w` by `smoothing` ([depth], or null), rotates and quantizes each row.
void pack_q8(Runtime& runtime, const Matrix& w, const float* smoothing, StripPlacement placement,
             uint8_t* packed, float* scales);

// Writes the `depth` codes of the channel in `lane` of a q8, q6 or q4 strip; see kernels/q8.h and
// kernels/low_bit.h. Each code must be valid for the type.
void write_codes(DType type, const int8_t* codes, int depth, int lane, uint8_t* strip);
void read_codes(DType type, const uint8_t* strip, int depth, int lane, int8_t* codes);

}  // namespace skipstone
