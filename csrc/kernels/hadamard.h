// Building blocks of the fast Walsh-Hadamard transform, without its 1 / sqrt(n) factor.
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
  return fma(v, load(kSigns.of), swap_lanes<Distance>(v));
}

SKIPSTONE_INLINE F hadamard_16(F v) {
  return butterfly<8>(butterfly<4>(butterfly<2>(butterfly<1>(v))));
}

SKIPSTONE_INLINE void store_hadamard_4(F v0, F v1, F v2, F v3, float* p, int distance) {
  const F a = v0 + v1, b = v0 - v1, c = v2 + v3, d = v2 - v3;
  store(p, a + c);
  store(p + distance, b + d);
  store(p + 2 * distance, a - c);
  store(p + 3 * distance, b - d);
}

// Combines transforms of `done` floats each into transforms of `hadamard_width(depth)` floats.
SKIPSTONE_INLINE void finish_hadamard(float* x, int depth, int done) {
  const int width = hadamard_width(depth);
  int distance = done;
  for (; 4 * distance <= width; distance *= 4) {  // Two rounds for each load and store.
    for (float* block = x; block < x + depth; block += 4 * distance) {
      for (float* p = block; p < block + distance; p += kLanes) {
        const auto at = [&](int i) { return load(p + i * distance); };
        store_hadamard_4(at(0), at(1), at(2), at(3), p, distance);
      }
    }
  }
  for (float* block = x; distance < width && block < x + depth; block += 2 * distance) {
    for (float* p = block; p < block + distance; p += kLanes) {
      const F a = load(p), b = load(p + distance);
      store(p, a + b);
      store(p + distance, a - b);
    }
  }
}

}  // namespace skipstone::SKIPSTONE_ISA
