// See low_rank.h.
#include "isa/vector.h"
#include "kernels/kernels.h"

namespace skipstone::SKIPSTONE_ISA {
namespace {

// One tile of B at rank 16 in f16. The next tile's arrives while the base's matmul runs.
constexpr int kAheadBytes = 2048;

template <DType Type, int Rows>
SKIPSTONE_INLINE void sum_strip(const LowRankStrip& strip, const float* x, ptrdiff_t x_stride,
                                float* y, ptrdiff_t y_stride) {
  F sums[Rows];
  SKIPSTONE_UNROLL for (F& sum : sums) sum = splat(0);
  const uint8_t* w = strip.weights;
  x += strip.column;
  _Pragma("GCC unroll 2") for (const float* end = x + strip.depth; x < end;
                               ++x, w += kLanes * size_of(Type)) {
    const F weights = Type == DType::kF16 ? load_f16(w) : load(reinterpret_cast<const float*>(w));
    prefetch<2>(w, kAheadBytes);
    SKIPSTONE_UNROLL for (int r = 0; r < Rows; ++r) {
      sums[r] = fma(weights, splat(x[r * x_stride]), sums[r]);
    }
  }
  const F scale = splat(strip.scale);
  SKIPSTONE_UNROLL for (int r = 0; r < Rows; ++r) store(y + r * y_stride, sums[r] * scale);
}

template <DType Type>
void sum_strips(const LowRankArgs& args) {
  for_each_row_tile(args.rows, [&]<int Rows>(int row, int) {
    for (int i = 0; i < args.strip_count; ++i) {
      sum_strip<Type, Rows>(args.strips[i], args.x + row * args.x_stride, args.x_stride,
                            args.y + row * args.y_stride + i * kLanes, args.y_stride);
    }
  });
}

}  // namespace

void low_rank(const LowRankArgs& args) {
  (args.type == DType::kF16 ? sum_strips<DType::kF16> : sum_strips<DType::kF32>)(args);
}

}  // namespace skipstone::SKIPSTONE_ISA
