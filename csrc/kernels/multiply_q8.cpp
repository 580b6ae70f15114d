// One tile of y = x W^T in q8. The sums are exact integers (see q8.h), so each instruction set adds
// them in the order that suits it. A tile's four strips are four read streams.
#include "kernels/epilogue.h"

namespace skipstone::SKIPSTONE_ISA {
namespace {

constexpr int kSteps = q8::kGroup / 4;  // Vectors of a strip that one group meets.

using Sums = I[kTileStrips];

struct Operands {
  const uint8_t *w, *x;
  ptrdiff_t depth, strip_bytes, x_bytes;
};

// From byte `at` of a strip to where its stream will be shortly, which may be in the next tile.
SKIPSTONE_INLINE ptrdiff_t shortly_ahead(ptrdiff_t at, ptrdiff_t strip_bytes) {
  return kPrefetchBytes + (at + kPrefetchBytes < strip_bytes ? 0 : (kTileStrips - 1) * strip_bytes);
}

// For 16-bit lanes. A group must be widened into a second set of sums, and there are no registers
// for those. So a group's weights stay in registers instead, and every row of the band passes by.
void sum_by_groups(Operands o, int rows, Sums* out) {
  constexpr int kWide = tile_width(kTileRows);
  for (int r = 0; r < rows; ++r) {
    for (I& sum : out[r]) sum = splat_int(0);
  }
  const uint8_t* groups = o.x;
  for (ptrdiff_t at = 0; at < o.strip_bytes;
       at += kSteps * kVectorBytes, groups += sizeof(q8::Group)) {
    const ptrdiff_t ahead = shortly_ahead(at, o.strip_bytes);
    SKIPSTONE_UNROLL for (int strip = 0; strip < kTileStrips; strip += kWide) {
      I weights[kWide][kSteps];
      for_each_cell<kWide, kSteps>([&](int c, int step) {
        const uint8_t* w = o.w + at + (strip + c) * o.strip_bytes + step * kVectorBytes;
        weights[c][step] = load_int(w);
        prefetch<1>(w, ahead);
      });
      const uint8_t* x = groups;
      _Pragma("GCC unroll 2") for (Sums* row = out; row < out + rows; ++row, x += o.x_bytes) {
        I sums[kWide];
        SKIPSTONE_UNROLL for (I& sum : sums) sum = splat_word(x + offsetof(q8::Group, offsets));
        for_each_cell<kSteps, kWide>([&](int step, int c) {
          sums[c] = dot_bytes(sums[c], weights[c][step], splat_word(x + step * 4));
        });
        const I factors = splat_word(x + offsetof(q8::Group, factors));
        SKIPSTONE_UNROLL for (int c = 0; c < kWide; ++c) {
          add_dot_int16(*row + strip + c, sums[c], factors);
        }
      }
    }
  }
}

// For 32-bit lanes: a register tile of sums runs the whole depth. Of several passes over the tile,
// each prefetches its share of the next one.
template <int Rows, bool OnlyPass>
void sum_in_registers(Operands o, int pass, int passes, Sums* out) {
  constexpr int kWide = tile_width(Rows);
  const int pace = ceil_div(kVectorBytes, passes);
  for (int strip = 0; strip < kTileStrips; strip += kWide) {
    const uint8_t *w = o.w + strip * o.strip_bytes, *x = o.x;
    ptrdiff_t next = kTileStrips * o.strip_bytes + pass * o.strip_bytes / passes;
    I sums[Rows][kWide];
    for_each_cell<Rows, kWide>(
        [&](int r, int c) { sums[r][c] = splat_word(x + r * o.x_bytes + o.depth); });
    for (ptrdiff_t at = 0; at < o.strip_bytes; at += kVectorBytes, x += 4, next += pace) {
      I weights[kWide];
      SKIPSTONE_UNROLL for (int c = 0; c < kWide; ++c) {
        const uint8_t* start = w + c * o.strip_bytes;
        weights[c] = load_int(start + at);
        if constexpr (OnlyPass)
          prefetch<1>(start, at + shortly_ahead(at, o.strip_bytes));
        else
          prefetch<2>(start, next);
      }
      for_each_cell<Rows, kWide>([&](int r, int c) {
        sums[r][c] = dot_bytes(sums[r][c], weights[c], splat_word(x + r * o.x_bytes));
      });
    }
    for_each_cell<Rows, kWide>([&](int r, int c) { out[r][strip + c] = sums[r][c]; });
  }
}

}  // namespace

void multiply_q8(const Product& p, int tile, int first_row, int rows) {
  const ptrdiff_t strip_bytes = p.depth * kLanes, x_bytes = q8::token_bytes(p.depth);
  const auto operands = [&](int row) {
    return Operands{p.weights + tile * kTileStrips * strip_bytes, p.x + (first_row + row) * x_bytes,
                    p.depth, strip_bytes, x_bytes};
  };
  F scales[kTileStrips];
  for (int c = 0; c < kTileStrips; ++c)
    scales[c] = load(p.weight_scales + tile * kTile + c * kLanes);

  Sums sums[kBandRows];
  if constexpr (kHasByteDot) {
    const int passes = ceil_div(rows, kTileRows);
    for_each_row_tile(rows, [&]<int Rows>(int row, int pass) {
      const auto sum = passes == 1 ? sum_in_registers<Rows, true> : sum_in_registers<Rows, false>;
      sum(operands(row), pass, passes, sums + row);
    });
  } else {
    sum_by_groups(operands(0), rows, sums);
  }
  for (int r = 0; r < rows; ++r) {
    const F x_scale = splat(p.x_scales[first_row + r]);
    F v[kTileStrips];
    SKIPSTONE_UNROLL for (int c = 0; c < kTileStrips; ++c) {
      v[c] = to_float(sums[r][c]) * (scales[c] * x_scale);
    }
    finish_row(p, tile, first_row + r, v);
  }
}

}  // namespace skipstone::SKIPSTONE_ISA
