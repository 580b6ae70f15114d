// One tile of y = x W^T, for q8 and for float weights, with the epilogue applied in place.
//
// Order: integer sums are exact, and a float sum runs left to right in its own lane. So the height
// of a register tile, which follows the batch, changes no bit.
//
// Memory: a tile's four strips are four read streams. With one register tile of rows the product is
// bound by reads, and prefetches a short way ahead. With more, the tile is read from cache again
// and again, and meanwhile each pass fetches its share of the next tile.
#include "isa/vector.h"
#include "kernels/kernels.h"

namespace skipstone::SKIPSTONE_ISA {
namespace {

constexpr int kSteps = q8::kGroup / 4;  // Vectors of a strip that one group meets.
constexpr int kNearBytes = 1024;

struct Operands {
  const uint8_t* w;
  ptrdiff_t strip_bytes;
  const uint8_t* x;
  ptrdiff_t x_bytes;
  int depth;
  ptrdiff_t ahead;  // From `w` to the first line to prefetch.
  int pace;         // How far prefetching moves for each vector read.
};

template <int Rows, int Wide, int Level>
void sum_q8(const Operands& o, I (*out)[kTileStrips], int strip) {
  const uint8_t *w = o.w + strip * o.strip_bytes, *x = o.x;
  const uint8_t* fetched = w;
  const ptrdiff_t strip_bytes = o.strip_bytes, x_bytes = o.x_bytes, pace = o.pace;
  ptrdiff_t ahead = o.ahead;
  I sums[Rows][Wide];
  const auto start_from = [&](ptrdiff_t offset) {
    for_each_cell<Rows, Wide>(
        [&](int r, int c) { sums[r][c] = splat_word(x + r * x_bytes + offset); });
  };
  if constexpr (kHasByteDot)
    start_from(o.depth);
  else
    for_each_cell<Rows, Wide>([&](int r, int c) { out[r][strip + c] = splat_int(0); });

  for (int left = o.depth; left > 0; left -= q8::kGroup) {
    if constexpr (!kHasByteDot) start_from(offsetof(q8::Group, offsets));
    SKIPSTONE_UNROLL for (int step = 0; step < kSteps; ++step) {
      I weights[Wide];
      SKIPSTONE_UNROLL for (int c = 0; c < Wide; ++c) {
        weights[c] = load_int(w + c * strip_bytes + step * kVectorBytes);
        prefetch<Level>(fetched + c * strip_bytes, ahead);
      }
      ahead += pace;
      SKIPSTONE_UNROLL for (int r = 0; r < Rows; ++r) {
        const I codes = splat_word(x + r * x_bytes + step * 4);
        SKIPSTONE_UNROLL for (int c = 0; c < Wide; ++c) {
          sums[r][c] = dot_bytes(sums[r][c], weights[c], codes);
        }
      }
    }
    if constexpr (!kHasByteDot) {
      for_each_cell<Rows, Wide>([&](int r, int c) {
        I* total = &out[r][strip + c];
        const I factors = splat_word(x + r * x_bytes + offsetof(q8::Group, factors));
        store_int(total, dot_int16(load_int(total), sums[r][c], factors));
      });
    }
    w += kSteps * kVectorBytes;
    x += kHasByteDot ? q8::kGroup : sizeof(q8::Group);
  }
  if constexpr (kHasByteDot) {
    for_each_cell<Rows, Wide>([&](int r, int c) { out[r][strip + c] = sums[r][c]; });
  }
}

template <DType Type, int Rows, int Wide>
void sum_floats(const Operands& o, F (*out)[kTileStrips], int strip) {
  const uint8_t* w = o.w + strip * o.strip_bytes;
  const auto* x = reinterpret_cast<const float*>(o.x);
  F sums[Rows][Wide];
  for_each_cell<Rows, Wide>([&](int r, int c) { sums[r][c] = splat(0); });
  for (int k = 0; k < o.depth; ++k, w += kLanes * size_of(Type)) {
    F weights[Wide];
    SKIPSTONE_UNROLL for (int c = 0; c < Wide; ++c) {
      weights[c] = load_as_float<Type>(w + c * o.strip_bytes);
      prefetch<1>(w + c * o.strip_bytes, kNearBytes);
    }
    for_each_cell<Rows, Wide>(
        [&](int r, int c) { sums[r][c] = fma(weights[c], splat(x[r * o.depth + k]), sums[r][c]); });
  }
  for_each_cell<Rows, Wide>([&](int r, int c) { out[r][strip + c] = sums[r][c]; });
}

SKIPSTONE_INLINE F silu(F x) {
  return x / (splat(1.0f) + exp2(min(x * splat(-kLog2E), splat(80.0f))));
}

SKIPSTONE_INLINE void finish_row(const Product& p, int tile, int row, F* v) {
  if (p.bias) {
    SKIPSTONE_UNROLL for (int c = 0; c < kTileStrips; ++c) {
      v[c] = v[c] + load(p.bias + tile * kTile + c * kLanes);
    }
  }
  if (p.epilogue == Epilogue::kGatedSilu) {
    float* y = p.y + row * p.y_stride + tile * (kTile / 2);
    store(y, silu(v[0]) * v[1]);
    store(y + kLanes, silu(v[2]) * v[3]);
    return;
  }
  float* y = p.y + row * p.y_stride + tile * kTile;
  SKIPSTONE_UNROLL for (int c = 0; c < kTileStrips; ++c, y += kLanes) {
    store(y, p.epilogue == Epilogue::kAdd ? load(y) + v[c] : v[c]);
  }
}

void multiply_q8(const Product& p, int tile, int first_row, int rows) {
  const ptrdiff_t strip_bytes = p.depth * kLanes, x_bytes = q8::token_bytes(p.depth);
  const uint8_t* w = p.weights + tile * kTileStrips * strip_bytes;
  const int passes = ceil_div(rows, kTileRows);
  for_each_row_tile(rows, [&]<int Rows>(int row, int pass) {
    constexpr int kWide = tile_width(Rows);
    row += first_row;
    const ptrdiff_t ahead = kTileStrips * strip_bytes + pass * strip_bytes / passes;
    const Operands o{w,
                     strip_bytes,
                     p.x + row * x_bytes,
                     x_bytes,
                     p.depth,
                     passes == 1 ? kNearBytes : ahead,
                     ceil_div(kVectorBytes, passes)};
    I sums[Rows][kTileStrips];
    for (int strip = 0; strip < kTileStrips; strip += kWide) {
      if (passes == 1)
        sum_q8<Rows, kWide, 1>(o, sums, strip);
      else
        sum_q8<Rows, kWide, 2>(o, sums, strip);
    }
    for (int r = 0; r < Rows; ++r) {
      const F x_scale = splat(p.x_scales[row + r]);
      F v[kTileStrips];
      SKIPSTONE_UNROLL for (int c = 0; c < kTileStrips; ++c) {
        v[c] = to_float(sums[r][c]) * (load(p.weight_scales + tile * kTile + c * kLanes) * x_scale);
      }
      finish_row(p, tile, row + r, v);
    }
  });
}

template <DType Type>
void multiply_floats(const Product& p, int tile, int first_row, int rows) {
  const ptrdiff_t strip_bytes = p.depth * kLanes * size_of(Type), x_bytes = p.depth * 4;
  const uint8_t* w = p.weights + tile * kTileStrips * strip_bytes;
  for_each_row_tile(rows, [&]<int Rows>(int row, int) {
    constexpr int kWide = tile_width(Rows);
    row += first_row;
    const Operands o{w, strip_bytes, p.x + row * x_bytes, x_bytes, p.depth, 0, 0};
    F sums[Rows][kTileStrips];
    for (int strip = 0; strip < kTileStrips; strip += kWide) {
      sum_floats<Type, Rows, kWide>(o, sums, strip);
    }
    for (int r = 0; r < Rows; ++r) finish_row(p, tile, row + r, sums[r]);
  });
}

}  // namespace

void multiply(const Product& p, int tile, int first_row, int rows) {
  switch (p.type) {
    case DType::kQ8:
      return multiply_q8(p, tile, first_row, rows);
    case DType::kF32:
      return multiply_floats<DType::kF32>(p, tile, first_row, rows);
    case DType::kBF16:
      return multiply_floats<DType::kBF16>(p, tile, first_row, rows);
    case DType::kF16:
      return multiply_floats<DType::kF16>(p, tile, first_row, rows);
  }
}

}  // namespace skipstone::SKIPSTONE_ISA
