// Lays out a checkpoint's matrices for the kernels, and gathers the statistics that q8 needs.
#pragma once

#include "runtime.h"

namespace skipstone {

// A row-major matrix of floats in any stored precision.
struct Matrix {
  DType type;
  const void* data;
  int rows, columns;

  void read_row(int row, float* out) const;
};

// Where a matrix's strips go among those of a fused matrix: `first`, then every `step`th.
struct StripPlaces {
  int first, step;
  ptrdiff_t of(int strip) const { return first + static_cast<ptrdiff_t>(strip) * step; }
};

// Copies `w` into zeroed strips of the same precision.
void pack_floats(Runtime& runtime, const Matrix& w, StripPlaces places, uint8_t* packed);

// Multiplies each column of `w` by its `factors` (padded to the depth), rotates and rounds. Also
// writes to `offsets` each row's product with `means`, which makes up for centred inputs.
void pack_q8(Runtime& runtime, const Matrix& w, const float* factors, const float* means,
             StripPlaces places, uint8_t* packed, float* scales, float* offsets);

// Adds each column's sum to `sums` and its sum of squares to `squares`, top to bottom. With
// `unit_rows`, each row is first scaled to an RMS of 1.
void add_moments(const Matrix& x, bool unit_rows, double* sums, double* squares);

}  // namespace skipstone
