// One tile of y = x W^T in the block formats; blocks.h gives the layout, the bounds and the order.
//
// The tile is read a chunk of a strip at a time. The first pass over a chunk unpacks its codes as
// it multiplies one or two rows, and leaves them as bytes in the L1 cache for the other rows. A
// step's integer sums fill the registers, so the float sums are in that cache too.
#include "kernels/block_decoders.h"
#include "kernels/epilogue.h"

namespace skipstone::SKIPSTONE_ISA {
namespace {

using blocks::Activations, blocks::ChunkLayout, blocks::Format, blocks::kBlock, blocks::kChunk,
    blocks::Range;

constexpr int kBlockVectors = kBlock / 4;
constexpr int kFirstPassRows = min_int(2, kTileRows);

template <Range R>
constexpr int kDigits = R == Range::kWide && !kHasInt8Dot ? 2 : 1;
// Of a wide code, below those that make a centered one.
template <int Step>
constexpr int kLowBits = Step == kBlock ? 3 : 2;

// About how many cache lines a block is stored in, with its scales.
SKIPSTONE_INLINE constexpr int block_lines(Range range) {
  return range == Range::kSmall ? 5 : range == Range::kCentered ? 7 : 9;
}

// One chunk of one strip, as its passes see it.
struct Chunk : StepScales {
  I bytes[kChunk / kBlock][2][kBlockVectors];  // By block and digit.
  const uint8_t *codes, *table;
  int blocks;
  bool has_offset;
  ptrdiff_t x_bytes;
  // Every pass prefetches its share of the next chunk, so that the memory bus is never idle.
  const uint8_t* ahead;
  ptrdiff_t prefetch_step;
};

// Adds a chunk's products to `Rows` rows of `out`. `load_codes(block, digit, j)` gives a vector.
template <Range R, int Step, int Rows, typename Load>
SKIPSTONE_INLINE void add_products(Chunk& chunk, const uint8_t* x, float* out, Load load_codes) {
  constexpr int kSteps = kBlock / Step, kVectors = Step / 4, kLines = block_lines(R);
  const ptrdiff_t x_bytes = chunk.x_bytes, prefetch_step = chunk.prefetch_step;
  const bool has_offset = chunk.has_offset;
  const uint8_t* ahead = chunk.ahead;
  const auto row = [&](int r) { return reinterpret_cast<const Activations*>(x + r * x_bytes); };
  const auto for_each_row = [](auto body) SKIPSTONE_INLINE_LAMBDA {
    SKIPSTONE_UNROLL for (int r = 0; r < Rows; ++r) body(r);
  };

  for (int block = 0, blocks = chunk.blocks; block < blocks; ++block, x += sizeof(Activations)) {
    SKIPSTONE_UNROLL for (int i = 0; i < kLines; ++i, ahead += prefetch_step) {
      prefetch<1>(ahead, 0);
    }
    SKIPSTONE_UNROLL for (int step = 0; step < kSteps; ++step) {
      const int field = kSteps == 1 ? 0 : 1 + step;
      I totals[Rows];
      SKIPSTONE_UNROLL for (int digit = 0; digit < kDigits<R>; ++digit) {
        const bool from_zero = R == Range::kSmall || digit || (R == Range::kWide && !kByteOffset);
        I sums[Rows];
        SKIPSTONE_UNROLL for (int v = 0; v < kVectors; ++v) {
          const int j = step * kVectors + v;
          const I codes = load_codes(block, digit, j);
          for_each_row([&](int r) SKIPSTONE_INLINE_LAMBDA {
            const auto word = splat_word(row(r)->codes + 4 * j);
            if (v == 0) {
              sums[r] = from_zero ? splat_int(0) : splat_word(row(r)->starts + field);
              if (R == Range::kWide && kHasInt8Dot) sums[r] = shift_left(sums[r], kLowBits<Step>);
            }
            const bool saves_add = !kHasInt8Dot && from_zero && v == 0;
            sums[r] = saves_add ? dot_int8(codes, word) : dot_int8(sums[r], codes, word);
          });
        }
        const int factor = kDigits<R> == 2 && digit == 0 ? 1 << kLowBits<Step> : 1;
        for_each_row([&](int r) SKIPSTONE_INLINE_LAMBDA {
          if constexpr (!kHasInt8Dot) sums[r] = dot_int16(sums[r], splat_int(factor * 0x10001));
          totals[r] = digit ? totals[r] + sums[r] : sums[r];
        });
      }
      const int at = (block * kSteps + step) * kLanes;
      const F scale = load(chunk.scales + at);
      const auto add = [&](int r, F term) SKIPSTONE_INLINE_LAMBDA {
        store(out + r * kTile, fma(term, splat(row(r)->scale), load(out + r * kTile)));
      };
      if (has_offset) {
        const F offset = load(chunk.offsets + at);
        for_each_row([&](int r) SKIPSTONE_INLINE_LAMBDA {
          add(r, fma(offset, splat(row(r)->minus_sums[field]), scale * to_float(totals[r])));
        });
      } else {
        for_each_row([&](int r) SKIPSTONE_INLINE_LAMBDA { add(r, scale * to_float(totals[r])); });
      }
      // Stops the optimiser from holding the float sums in registers, and spilling the others.
      if constexpr (Rows > kFirstPassRows) asm volatile("" ::: "memory");
    }
  }
  chunk.ahead = ahead;
}

template <int Bits, bool Table, Range R, int Step, int Rows>
SKIPSTONE_INLINE void first_pass(Chunk& chunk, const uint8_t* x, float* out) {
  const uint8_t *stored = chunk.codes, *table = chunk.table;
  const auto unpack = [&](int block, int digit, int j) SKIPSTONE_INLINE_LAMBDA {
    I codes = load_block_codes<Bits>(stored + block * Bits * kVectorBytes, j);
    if constexpr (Table) codes = lookup_bytes(table, codes);
    if constexpr (R == Range::kWide && !kByteOffset) codes = add_bytes(codes, splat_byte(128));
    if constexpr (kDigits<R> == 2) {
      constexpr int kLow = kLowBits<Step>;
      codes = digit ? bit_field(codes, kLow, 0) : bit_field(codes, 8 - kLow, kLow);
    }
    if constexpr (Rows == kFirstPassRows) store_int(&chunk.bytes[block][digit][j], codes);
    return codes;
  };
  add_products<R, Step, Rows>(chunk, x, out, unpack);
}

template <Range R, int Step, int Rows>
__attribute__((noinline)) void later_pass(Chunk& chunk, const uint8_t* x, float* out) {
  const auto unpacked = [&](int block, int digit, int j) SKIPSTONE_INLINE_LAMBDA {
    return load_int(&chunk.bytes[block][digit][j]);
  };
  add_products<R, Step, Rows>(chunk, x, out, unpacked);
}

template <int Bits, bool Table, Range R, int Step>
void add_chunk(Chunk& chunk, const uint8_t* x, int rows, float* out) {
  if constexpr (kFirstPassRows > 1) {
    if (rows == 1) return first_pass<Bits, Table, R, Step, 1>(chunk, x, out);
  }
  first_pass<Bits, Table, R, Step, kFirstPassRows>(chunk, x, out);
  for_each_row_tile(rows - kFirstPassRows, [&]<int Rows>(int row, int) {
    row += kFirstPassRows;
    later_pass<R, Step, Rows>(chunk, x + row * chunk.x_bytes, out + row * kTile);
  });
}

using AddChunk = void (*)(Chunk&, const uint8_t* x, int rows, float* out);

// These are all the cases that `block_format` gives.
AddChunk choose_decoder(const Format& f) {
  using enum Range;
  if (f.step == kBlock) {
    if (f.has_table && f.range == kWide) return add_chunk<4, true, kWide, kBlock>;
    if (f.has_table) return add_chunk<4, true, kCentered, kBlock>;
    if (f.bits == 4) return add_chunk<4, false, kSmall, kBlock>;
    if (f.bits == 5) return add_chunk<5, false, kCentered, kBlock>;
    return add_chunk<8, false, kWide, kBlock>;
  }
  if (f.has_table) return add_chunk<4, true, kCentered, 16>;
  if (f.bits == 2) return add_chunk<2, false, kSmall, 16>;
  if (f.bits == 3) return add_chunk<3, false, kSmall, 16>;
  if (f.bits == 6) return add_chunk<6, false, kCentered, 16>;
  return add_chunk<8, false, kWide, 16>;
}

// Reads one strip from its first chunk to its last.
struct Cursor {
  const Format* format;
  const uint8_t* data;
  AddChunk add_chunk;
  ChunkLayout layout;
  int prefetch_step;
};

}  // namespace

void matmul_blocks(const MatmulArgs& args, int tile, int first_row, int rows) {
  const int passes = 1 + (rows > kFirstPassRows ? ceil_div(rows - kFirstPassRows, kTileRows) : 0);
  Cursor cursors[kTileStrips];
  for (int c = 0; c < kTileStrips; ++c) {
    const auto [format, data] = args.strips[tile * kTileStrips + c];
    cursors[c] = {format, data, nullptr, {}, 0};
    if (!format) continue;
    cursors[c].add_chunk = choose_decoder(*format);
    cursors[c].layout = format->chunk(kChunk);
    const int prefetches = passes * kChunk / kBlock * block_lines(format->range);
    cursors[c].prefetch_step = ceil_div(cursors[c].layout.bytes, prefetches);
  }
  alignas(kVectorBytes) float sums[kBandRows * kTile];
  for (int i = 0; i < rows * kTile; i += kLanes) store(sums + i, splat(0));

  Chunk chunk;
  chunk.x_bytes = blocks::activation_bytes(args.depth);
  const uint8_t* x = args.x + first_row * chunk.x_bytes;
  for (int left = args.depth; left > 0;
       left -= kChunk, x += kChunk / kBlock * sizeof(Activations)) {
    const int inputs = min_int(kChunk, left);
    chunk.blocks = inputs / kBlock;
    for (int c = 0; c < kTileStrips; ++c) {
      Cursor& strip = cursors[c];
      if (!strip.format) continue;
      const Format& f = *strip.format;
      if (inputs < kChunk) strip.layout = f.chunk(inputs);
      unpack_scales(f, strip.layout, strip.data, chunk.blocks << (f.step < kBlock), chunk);
      chunk.codes = strip.data + strip.layout.codes;
      chunk.table = f.table;
      chunk.has_offset = f.has_offset();
      strip.data += strip.layout.bytes;
      // The next tile starts where the last strip ends.
      const bool ends_tile = left <= kChunk && c == kTileStrips - 1;
      chunk.ahead = cursors[ends_tile ? c : (c + 1) % kTileStrips].data;
      chunk.prefetch_step = strip.prefetch_step;
      strip.add_chunk(chunk, x, rows, sums + c * kLanes);
    }
  }
  for (int r = 0; r < rows; ++r) {
    F v[kTileStrips];
    SKIPSTONE_UNROLL for (int c = 0; c < kTileStrips; ++c) v[c] =
        load(sums + r * kTile + c * kLanes);
    apply_epilogue(args, tile, first_row + r, v);
  }
}

}  // namespace skipstone::SKIPSTONE_ISA
