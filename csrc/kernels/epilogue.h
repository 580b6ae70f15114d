// What both matmuls do with one row of a finished tile: bias, adapter, then the `Epilogue`.
#pragma once

#include "isa/vector.h"
#include "kernels/kernels.h"

namespace skipstone::SKIPSTONE_ISA {

SKIPSTONE_INLINE F silu(F x) {
  return x / (splat(1.0f) + exp2(min(x * splat(-kLog2E), splat(80.0f))));
}

// x (1 + tanh(u)) / 2 is x / (1 + exp(-2u)), where u = sqrt(2 / pi) (x + 0.044715 x^3).
SKIPSTONE_INLINE F gelu(F x) {
  constexpr float kLinear = -1.5957691216f * kLog2E, kCubic = 0.044715f * kLinear;
  const F exponent = x * fma(x * x, splat(kCubic), splat(kLinear));
  return x / (splat(1.0f) + exp2(min(exponent, splat(80.0f))));
}

// x (1 + erf(x / sqrt(2))) / 2 is max(x, 0) - |x| Q(|x|), where Q is the normal distribution's
// tail. Its eighth root is smooth enough for a polynomial, so this needs no exp and no division.
// The error is under 2e-7, beside the result's own rounding.
SKIPSTONE_INLINE F exact_gelu(F x) {
  const F a = min(abs(x), splat(6.0f));
  F p = fma(splat(-2.9097245e-07f), a, splat(7.4051777e-06f));
  p = fma(p, a, splat(-5.9799837e-05f));
  p = fma(p, a, splat(3.281609e-05f));
  p = fma(p, a, splat(0.0015070643f));
  p = fma(p, a, splat(-0.00067475426f));
  p = fma(p, a, splat(-0.031926524f));
  p = fma(p, a, splat(-0.091457814f));
  p = fma(p, a, splat(0.91700405f));
  p = p * p;
  p = p * p;
  return max(splat(0.0f), x) - p * p * a;
}

SKIPSTONE_INLINE F clamped_swiglu(F gate, F up, EpilogueConstants c) {
  gate = min(gate, splat(c.limit));
  up = max(min(up, splat(c.limit)), splat(-c.limit));
  const F exponent = min(gate * splat(c.alpha * -kLog2E), splat(80.0f));
  return gate / (splat(1.0f) + exp2(exponent)) * (up + splat(1.0f));
}

// tanh(u) is (1 - e) / (1 + e), where e = exp(-2u). Adding 0 x keeps a NaN from becoming `limit`.
SKIPSTONE_INLINE F softcap(F x, float limit) {
  const F e = exp2(min(x * splat(-2 * kLog2E / limit), splat(80.0f)));
  return fma(x, splat(0.0f), (splat(1.0f) - e) / (splat(1.0f) + e) * splat(limit));
}

// Writes an activation of four vectors.
SKIPSTONE_INLINE void store_activated(Epilogue function, float limit, const F* v, float* y) {
  const auto each = [&](auto activation) SKIPSTONE_INLINE_LAMBDA {
    SKIPSTONE_UNROLL for (int c = 0; c < kTileStrips; ++c) store(y + c * kLanes, activation(v[c]));
  };
  if (function == Epilogue::kExactGelu) return each([](F x) { return exact_gelu(x); });
  if (function == Epilogue::kGelu) return each([](F x) { return gelu(x); });
  if (function == Epilogue::kRelu) return each([](F x) { return max(splat(0.0f), x); });
  if (function == Epilogue::kTanh) limit = 1;
  each([limit](F x) { return softcap(x, limit); });
}

// `v` holds the row's four strips.
SKIPSTONE_INLINE void apply_epilogue(const MatmulArgs& args, int tile, int row, F* v) {
  if (args.bias) {
    SKIPSTONE_UNROLL for (int c = 0; c < kTileStrips; ++c) {
      v[c] = v[c] + load(args.bias + tile * kTile + c * kLanes);
    }
  }
  if (const float* addend = args.addends ? args.addends[row - args.first_addend_row] : nullptr) {
    SKIPSTONE_UNROLL for (int c = 0; c < kTileStrips; ++c) v[c] = v[c] + load(addend + c * kLanes);
  }
  if (is_gated(args.epilogue)) {
    float* y = args.y + row * args.y_stride + tile * (kTile / 2);
    if (args.epilogue == Epilogue::kGatedClamped) {
      store(y, clamped_swiglu(v[0], v[1], args.constants));
      store(y + kLanes, clamped_swiglu(v[2], v[3], args.constants));
      return;
    }
    if (args.epilogue == Epilogue::kGatedExactGelu) {
      store(y, exact_gelu(v[0]) * v[1]);
      store(y + kLanes, exact_gelu(v[2]) * v[3]);
      return;
    }
    const bool is_silu = args.epilogue == Epilogue::kGatedSilu;
    store(y, (is_silu ? silu(v[0]) : gelu(v[0])) * v[1]);
    store(y + kLanes, (is_silu ? silu(v[2]) : gelu(v[2])) * v[3]);
    return;
  }
  float* y = args.y + row * args.y_stride + tile * kTile;
  if (is_activation(args.epilogue))
    return store_activated(args.epilogue, args.constants.limit, v, y);
  SKIPSTONE_UNROLL for (int c = 0; c < kTileStrips; ++c, y += kLanes) {
    store(y, args.epilogue == Epilogue::kAdd ? load(y) + v[c] : v[c]);
  }
}

}  // namespace skipstone::SKIPSTONE_ISA
