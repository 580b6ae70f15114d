// One head of a Gated DeltaNet layer (linear attention). For each token, with x its projections:
//
//   q, k, v = SiLU(causal convolution of x), with q and k scaled to L2 norms key_dim^-1/2 and 1
//   decay = exp(-exp(a_log) softplus(a + dt_bias))
//   u = sigmoid(b) (v - decay S^T k)
//   y = RMSNorm(decay S^T q + (k . q) u) SiLU(z)
//   S = decay S + k u^T
//
// Layout: the state S is [strips of 16 values][key_dim][16]. No sum crosses the values, so a strip
// stays in the L1 cache for all the tokens of a call. A row of inputs is q, k and v, each padded
// with zeros to whole vectors, and then a vector that starts with a and b.
//
// Order: tokens go one by one, and a sum over keys runs from the first to the last. So neither the
// chunking of a sequence nor the ISA changes a bit.
#pragma once

#include "isa/common.h"

namespace skipstone {

struct DeltaShape {
  int key_dim, value_dim;
  int conv_width;  // The convolution's taps, of which the last is the token's own.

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
  const float* conv_weights;  // [conv_width][channels]
  const float* gain;          // [values]
  float a_log, dt_bias, norm_eps;
  const float* inputs;  // conv_width - 1 earlier rows, and then the `rows` to process.
  int rows;
  int committed_rows;  // Only this many leading rows update `state`.
  int replayed_rows;   // This many leading rows give no output, and are absent from `z` and `y`.
  float* state;
  const float* z;  // Each row may be read up to the next whole vector.
  float* y;
  ptrdiff_t z_stride, y_stride;
  float* scratch;
};

}  // namespace skipstone
