// The gated delta rule, see gated_delta.h; and the gate that such models put on attention.
#include "isa/vector.h"
#include "kernels/kernels.h"

namespace skipstone::SKIPSTONE_ISA {
namespace {

// In a mixed row, the numbers that follow q, k and v.
enum Scalar { kDecay, kStrength, kOverlap };

constexpr float kLengthEps = 1e-6f;
// Each strip has two chains of sums. A second strip hides their latency, where there is room.
constexpr int kStrips = kAccumulators >= 8 ? 2 : 1;

SKIPSTONE_INLINE F exp(F x) { return exp2(min(x * splat(kLog2E), splat(80.0f))); }
SKIPSTONE_INLINE F one_plus_exp_of_minus(F x) { return splat(1.0f) + exp(splat(0.0f) - x); }

// max(x, 0) + log(1 + e) for e = exp(-|x|). That log is 2 atanh(s), with s = e / (2 + e) <= 1/3.
SKIPSTONE_INLINE F softplus(F x) {
  const F e = exp(splat(0.0f) - abs(x)), s = e / (splat(2.0f) + e), square = s * s;
  F series = splat(2.0f / 15);
  SKIPSTONE_UNROLL for (int k = 13; k > 0; k -= 2) series = fma(series, square, splat(2.0f / k));
  return fma(s, series, max(x, splat(0.0f)));
}

SKIPSTONE_INLINE float dot(const float* a, const float* b, int n) {
  F sum = splat(0.0f);
  for (int i = 0; i < n; i += kLanes) sum = fma(load(a + i), load(b + i), sum);
  return sum_lanes(sum);
}

SKIPSTONE_INLINE void set_length(float* x, int n, float length) {
  const F factor = splat(length / __builtin_sqrtf(dot(x, x, n) + kLengthEps));
  for (int i = 0; i < n; i += kLanes) store(x + i, load(x + i) * factor);
}

// All that a token needs and that does not depend on the state. `window` ends with its inputs.
void mix(const DeltaRun& run, const float* window, F rate, float* out) {
  const DeltaShape shape = run.shape;
  const int keys = shape.keys(), channels = shape.channels(), stride = shape.row_floats();
  for (int c = 0; c < channels; c += kLanes) {
    F sum = splat(0.0f);
    for (int tap = 0; tap < shape.taps; ++tap) {
      sum = fma(load(run.filters + tap * channels + c), load(window + tap * stride + c), sum);
    }
    store(out + c, sum / one_plus_exp_of_minus(sum));
  }
  set_length(out, keys, 1.0f / __builtin_sqrtf(static_cast<float>(shape.key_dim)));
  set_length(out + keys, keys, 1.0f);
  const float* ab = window + (shape.taps - 1) * stride + channels;
  out[channels + kDecay] = first(exp(splat(0.0f) - rate * softplus(splat(ab[0] + run.step_bias))));
  out[channels + kStrength] = 1.0f / first(one_plus_exp_of_minus(splat(ab[1])));
  out[channels + kOverlap] = dot(out, out + keys, keys);
}

// Runs `Strips` strips over all the rows, and leaves in the place of each v what its q has read.
//
// A token's update is put off until the next token's sweep, which so loads and stores the strip
// just once. Updates that are not to be kept go to `spare`.
template <int Strips>
void scan(const DeltaRun& run, int column, float* mixed, float* spare) {
  const int dim = run.shape.key_dim, keys = run.shape.keys(), channels = run.shape.channels();
  const int stride = run.shape.row_floats(), strip = dim * kLanes;
  float* const state = run.state + column * dim;
  const float* from = state;
  F u[Strips] = {}, by_key[Strips], by_query[Strips];

  // `ahead` fetches half of the next strips, so that two sweeps hide the wait for memory.
  const auto sweep = [&]<bool Updates>(const float* last, const float* row, float* to,
                                       const float* ahead) __attribute__((always_inline)) {
    const F decay = splat(last[channels + kDecay]);
    SKIPSTONE_UNROLL for (int c = 0; c < Strips; ++c) by_key[c] = by_query[c] = splat(0.0f);
    for (int i = 0; i < dim; ++i) {
      prefetch<2>(ahead, i * (Strips * kVectorBytes / 2));
      SKIPSTONE_UNROLL for (int c = 0; c < Strips; ++c) {
        F s = load(from + c * strip + i * kLanes);
        if constexpr (Updates) {
          s = fma(splat(last[keys + i]), u[c], s * decay);
          store(to + c * strip + i * kLanes, s);
        }
        by_key[c] = fma(splat(row[keys + i]), s, by_key[c]);
        by_query[c] = fma(splat(row[i]), s, by_query[c]);
      }
    }
    from = to;
  };

  const float *next = state + Strips * strip, *second_half = next + Strips * strip / 2;
  float* row = mixed;
  for (int t = 0; t < run.rows; ++t, row += stride) {
    if (t == 0) {
      sweep.template operator()<false>(row, row, state, next);
    } else {
      sweep.template operator()<true>(row - stride, row, t <= run.kept ? state : spare,
                                      second_half);
    }
    const float* scalars = row + channels;
    SKIPSTONE_UNROLL for (int c = 0; c < Strips; ++c) {
      float* v = row + 2 * keys + column + c * kLanes;
      u[c] = (load(v) - splat(scalars[kDecay]) * by_key[c]) * splat(scalars[kStrength]);
      store(v, fma(splat(scalars[kOverlap]), u[c], splat(scalars[kDecay]) * by_query[c]));
    }
  }
  if (run.kept == run.rows) {
    sweep.template operator()<true>(row - stride, row - stride, state, second_half);
  }
}

}  // namespace

void gated_delta(const DeltaRun& run) {
  const DeltaShape shape = run.shape;
  const int stride = shape.row_floats(), values = shape.values();
  float *mixed = run.scratch, *spare = mixed + run.rows * stride;
  const F rate = exp(splat(run.log_rate));
  for (int t = 0; t < run.rows; ++t) mix(run, run.inputs + t * stride, rate, mixed + t * stride);

  int column = 0;
  for (; column + kStrips * kLanes <= values; column += kStrips * kLanes) {
    scan<kStrips>(run, column, mixed, spare);
  }
  if (column < values) scan<1>(run, column, mixed, spare);

  for (int t = 0; t < run.rows - run.silent; ++t) {
    float* read = mixed + (run.silent + t) * stride + 2 * shape.keys();
    const float power = dot(read, read, values) / static_cast<float>(shape.value_dim);
    const F factor = splat(1.0f / __builtin_sqrtf(power + run.norm_eps));
    for (int c = 0; c < values; c += kLanes) {
      const F z = load(run.z + t * run.z_stride + c);
      store(read + c,
            load(read + c) * factor * load(run.gain + c) * (z / one_plus_exp_of_minus(z)));
    }
    __builtin_memcpy(run.y + t * run.y_stride, read, shape.value_dim * sizeof(float));
  }
}

void gate_row(const float* gates, int n, float* x) {
  for (int i = 0; i < n; i += kLanes) {
    const F plain = load(x + i);
    store(x + i,
          keep_first(least(n - i, kLanes), plain / one_plus_exp_of_minus(load(gates + i)), plain));
  }
}

}  // namespace skipstone::SKIPSTONE_ISA
