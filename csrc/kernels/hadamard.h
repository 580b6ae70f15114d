// The pieces of a Hadamard transform, which is left unscaled.
#pragma once

#include "isa/vector.h"
#include "kernels/kernels.h"

namespace skipstone::SKIPSTONE_ISA {

// Lanes a and b, `Distance` apart, become a + b and a - b.
template <int Distance>
SKIPSTONE_INLINE F butterfly(F v) {
  alignas(64) static constexpr struct Signs {
    float of[kLanes];
    constexpr Signs() : of() {
      for (int i = 0; i < kLanes; ++i) of[i] = i & Distance ? -1.0f : 1.0f;
    }
  } kSigns;
  return fma(v, load(kSigns.of), exchange<Distance>(v));
}

SKIPSTONE_INLINE F hadamard_of_lanes(F v) {
  return butterfly<8>(butterfly<4>(butterfly<2>(butterfly<1>(v))));
}

// From transforms of runs of `done` floats to those of runs of `hadamard_width(depth)`.
SKIPSTONE_INLINE void join_hadamards(float* x, int depth, int done) {
  for (int distance = done; distance < hadamard_width(depth); distance *= 2) {
    for (float* block = x; block < x + depth; block += 2 * distance) {
      for (float* p = block; p < block + distance; p += kLanes) {
        const F a = load(p), b = load(p + distance);
        store(p, a + b);
        store(p + distance, a - b);
      }
    }
  }
}

}  // namespace skipstone::SKIPSTONE_ISA
