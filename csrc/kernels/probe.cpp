// Roofline probes, which bound the real kernels: pure reads, and pure arithmetic in registers.
#include "isa/vector.h"
#include "kernels/kernels.h"

namespace skipstone::SKIPSTONE_ISA {
namespace {

constexpr int kWide = tile_width(kTileRows);
constexpr int kSteps = 64;

// Makes the compiler treat the memory at `p` as read and written.
SKIPSTONE_INLINE void escape(const void* p) { asm volatile("" : : "r"(p) : "memory"); }

SKIPSTONE_INLINE I fetch(const I* p) { return load_int(p); }
SKIPSTONE_INLINE F fetch(const F* p) { return *p; }

// A register tile of `step(sum, a, b)`, on operands in the L1 cache.
template <typename Vector, typename Step>
void run_tile(int rounds, Step step) {
  Vector a[kSteps][kWide] = {}, b[kTileRows] = {}, sums[kTileRows][kWide] = {};
  for (int round = 0; round < rounds; ++round) {
    escape(a);
    escape(b);
    for (int k = 0; k < kSteps; ++k) {
      escape(b);
      Vector loaded[kWide];
      for_each_cell<1, kWide>([&](int, int c) { loaded[c] = fetch(a[k] + c); });
      for_each_cell<kTileRows, kWide>(
          [&](int r, int c) { sums[r][c] = step(sums[r][c], loaded[c], b + r); });
    }
  }
  for_each_cell<kTileRows, kWide>([&](int r, int c) { a[r][c] = sums[r][c]; });
  escape(a);
}

}  // namespace

void probe_read(const uint8_t* p, size_t bytes, int streams) {
  F top = splat(0);
  const size_t tile_bytes = static_cast<size_t>(streams) * kProbeStreamBytes;
  for (; bytes >= tile_bytes; bytes -= tile_bytes, p += tile_bytes) {
    for (int i = 0; i < kProbeStreamBytes; i += kVectorBytes) {
      for (int s = 0; s < streams; ++s) {
        prefetch<1>(p + s * kProbeStreamBytes + i, kPrefetchBytes);
        top = max(top, load(reinterpret_cast<const float*>(p + s * kProbeStreamBytes + i)));
      }
    }
  }
  const float result = reduce_max(top);
  escape(&result);
}

double probe_mac(int operand_bytes, int rounds) {
  if (operand_bytes == 1) {
    run_tile<I>(rounds, [](I sum, I a, const I* b) { return dot_int8(sum, a, splat_word(b)); });
  } else if (operand_bytes == 2) {
    run_tile<I>(rounds, [](I sum, I a, const I* b) { return dot_int16(sum, a, splat_word(b)); });
  } else {
    run_tile<F>(rounds, [](F sum, F a, const F* b) {
      return fma(a, splat(*reinterpret_cast<const float*>(b)), sum);
    });
  }
  return static_cast<double>(rounds) * kSteps * kTileRows * kWide * (kVectorBytes / operand_bytes);
}

}  // namespace skipstone::SKIPSTONE_ISA
