// One tile of y = x W^T, for f32, bf16 or f16 weights laid out as [strips][depth][16].
//
// Order: each output is summed left to right in its own lane, so the height of a register tile,
// which depends on the batch size, changes no bit.
#include "kernels/epilogue.h"

namespace skipstone::SKIPSTONE_ISA {
namespace {

template <DType Type>
SKIPSTONE_INLINE F load_as_float(const void* p) {
  if constexpr (Type == DType::kF32) return load(static_cast<const float*>(p));
  if constexpr (Type == DType::kBF16) return load_bf16(p);
  if constexpr (Type == DType::kF16) return load_f16(p);
}

template <DType Type, int Rows>
void sum_tile(const MatmulArgs& args, int tile, int row, F (*out)[kTileStrips]) {
  constexpr int kWide = tile_width(Rows), kStepBytes = kLanes * size_of(Type);
  const ptrdiff_t depth = args.depth, strip_bytes = depth * kStepBytes;
  const float* x = reinterpret_cast<const float*>(args.x) + row * depth;
  for (int strip = 0; strip < kTileStrips; strip += kWide) {
    const uint8_t* w = args.weights + (tile * kTileStrips + strip) * strip_bytes;
    F sums[Rows][kWide];
    for_each_cell<Rows, kWide>([&](int r, int c) { sums[r][c] = splat(0); });
    for (ptrdiff_t k = 0; k < depth; ++k, w += kStepBytes) {
      F weights[kWide];
      SKIPSTONE_UNROLL for (int c = 0; c < kWide; ++c) {
        weights[c] = load_as_float<Type>(w + c * strip_bytes);
        prefetch<1>(w + c * strip_bytes, kPrefetchBytes);
      }
      for_each_cell<Rows, kWide>(
          [&](int r, int c) { sums[r][c] = fma(weights[c], splat(x[r * depth + k]), sums[r][c]); });
    }
    for_each_cell<Rows, kWide>([&](int r, int c) { out[r][strip + c] = sums[r][c]; });
  }
}

}  // namespace

void matmul_float(const MatmulArgs& args, int tile, int first_row, int rows) {
  F sums[kBandRows][kTileStrips];
  for_each_row_tile(rows, [&]<int Rows>(int row, int) {
    const auto sum = args.type == DType::kF32    ? sum_tile<DType::kF32, Rows>
                     : args.type == DType::kBF16 ? sum_tile<DType::kBF16, Rows>
                                                 : sum_tile<DType::kF16, Rows>;
    sum(args, tile, first_row + row, sums + row);
  });
  for (int r = 0; r < rows; ++r) apply_epilogue(args, tile, first_row + r, sums[r]);
}

}  // namespace skipstone::SKIPSTONE_ISA
