// One head of a gated delta layer. For each token, with x its projections:
//
//   q, k, v = SiLU(causal convolution of x), with q and k scaled to the lengths key_dim^-1/2 and 1
//   decay = exp(-exp(log_rate) softplus(a + step_bias))
//   u = sigmoid(b) (v - decay S^T k)
//   y = RMSNorm(decay S^T q + (k . q) u) SiLU(z)
//   S = decay S + k u^T
//
// Layout: S is [strips of 16 values][key_dim][16]. No sum crosses the values, so a strip stays in
// the first-level cache for all the tokens of a run. A row of inputs is q, k and v, each padded
// with zeros to whole vectors, and then a vector that opens with a and b.
//
// Order: tokens go one by one, and a sum over keys runs from the first to the last. So neither the
// cuts between runs nor the instruction set change a bit.
#pragma once

#include "isa/common.h"

namespace skipstone {

struct DeltaShape {
  int key_dim, value_dim;
  int conv_width;  // Of the convolution, whose last tap is the token's own.

  SKIPSTONE_INLINE int keys() const { return round_up(key_dim, kLanes); }
  SKIPSTONE_INLINE int values() const { return round_up(value_dim, kLanes); }
  SKIPSTONE_INLINE int channels() const { return 2 * keys() + values(); }
  SKIPSTONE_INLINE int row_floats() const { return channels() + kLanes; }
  SKIPSTONE_INLINE int state_floats() const { return key_dim * values(); }
  SKIPSTONE_INLINE int scratch_floats(int rows) const {
    return rows * row_floats() + 2 * key_dim * kLanes;
  }
};

struct GatedDeltaArgs {
  DeltaShape shape;
  const float* conv_weights;  // [taps][channels]
  const float* gain;          // [values]
  float a_log, dt_bias, norm_eps;
  const float* inputs;  // The taps - 1 rows before the run, and then its own.
  int rows;
  int committed_rows;  // `state` takes in the first so many rows, and is untouched by the others.
  int replayed_rows;   // The first so many give no y, and have no place in `z` or `y`.
  float* state;
  const float* z;  // Each row may be read up to the next whole vector.
  float* y;
  ptrdiff_t z_stride, y_stride;
  float* scratch;
};

}  // namespace skipstone
