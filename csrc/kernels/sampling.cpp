// The passes over a whole row of logits that sampling and logprobs need.
#include "isa/vector.h"
#include "kernels/kernels.h"

namespace skipstone::SKIPSTONE_ISA {
namespace {

// The last n (under 16) numbers of a row, without reading past its end.
SKIPSTONE_INLINE F load_tail(const float* x, int n) {
  float lanes[kLanes];
  for (int i = 0; i < kLanes; ++i) lanes[i] = i < n ? x[i] : -kInfinity;
  return load(lanes);
}

// MurmurHash3's finaliser: a bijection in which each input bit flips about half of the output.
SKIPSTONE_INLINE uint32_t fmix32(uint32_t h) {
  h = (h ^ (h >> 16)) * 0x85EBCA6Bu;
  h = (h ^ (h >> 13)) * 0xC2B2AE35u;
  return h ^ (h >> 16);
}

}  // namespace

float row_max(const float* x, int n) {
  const int whole = n / kLanes * kLanes;
  F max_logit = max(load_tail(x + whole, n - whole), splat(-kInfinity));
  for (int i = 0; i < whole; i += kLanes) max_logit = max(load(x + i), max_logit);
  return reduce_max(max_logit);
}

float exp_and_sum(const float* x, int n, float max_logit, float factor, float* out) {
  const int whole = n / kLanes * kLanes;
  F total = splat(0);
  const auto exponentiate = [&](F v) { return exp2((v - splat(max_logit)) * splat(factor)); };
  const auto add = [&](int i, F weight) {
    store(out + i, weight);
    total = total + weight;
  };
  for (int i = 0; i < whole; i += kLanes) add(i, exponentiate(load(x + i)));
  if (whole < n) {
    add(whole, select_first(n - whole, exponentiate(load_tail(x + whole, n - whole)), splat(0)));
  }
  return reduce_sum(total);
}

void uniform_noise(uint64_t key, int n, float* out) {
  const auto low = static_cast<uint32_t>(key), high = static_cast<uint32_t>(key >> 32);
  for (int id = 0; id < n; ++id) {
    const uint32_t bits = fmix32(fmix32(static_cast<uint32_t>(id) + low) ^ high);
    // The factor is the float just under 2^-31, so that a large value cannot round up to 1.
    out[id] = static_cast<float>(static_cast<int32_t>(bits >> 1 | 1)) * 0x1.fffffep-32f;
  }
}

}  // namespace skipstone::SKIPSTONE_ISA
