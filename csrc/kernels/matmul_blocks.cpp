// One tile of y = x W^T in the block formats; blocks.h gives the layout, the bounds and the order.
//
// The tile is read a chunk of a strip at a time. The first pass over a chunk unpacks its codes as
// it multiplies a few rows, and leaves them as bytes in the L1 cache for the other rows. A
// step's integer sums fill the registers, so the float sums are in that cache too.
#include "kernels/block_decoders.h"
#include "kernels/epilogue.h"

namespace skipstone::SKIPSTONE_ISA {
namespace {

using blocks::Activations, blocks::ChunkLayout, blocks::Format, blocks::kBlock, blocks::kChunk,
    blocks::Range;

constexpr int kBlockVectors = kBlock / 4;

template <Range R>
constexpr int kDigits = R == Range::kWide && !kHasInt8Dot ? 2 : 1;
// Of a wide code, below those that make a centered one.
template <int Step>
constexpr int kLowBits = Step == kBlock ? 3 : 2;

// The most rows in each kind of pass.
struct Heights {
  int only;   // Unpacks the codes, and keeps none.
  int first;  // Unpacks them, and keeps them for the later passes. It has exactly this many rows.
  int later;
};
SKIPSTONE_INLINE constexpr Heights heights_of(int bits, Range range) {
  if (kTileRows == 1) return {0, 1, 1};
  // Tall passes that unpack are a fifth faster for a few rows, but they are much code. So only the
  // most common widths have them.
  if ((bits == 4 || bits == 6) && range != Range::kWide) return {5, 4, kTileRows};
  const bool has_room = range != Range::kWide || kHasInt8Dot || kAccumulators >= 2 * kTileRows;
  return {1, 2, has_room ? kTileRows : 3};  // Two digits take twice the registers.
}
// For each block, a pass prefetches this many lines of each strip.
SKIPSTONE_INLINE constexpr int prefetches(bool first_pass) { return first_pass ? 2 : 1; }

// One chunk of one strip, as its passes see it.
struct Chunk : StepScales {
  I bytes[kChunk / kBlock][2][kBlockVectors];  // By block and digit.
  const uint8_t *codes, *table;
  int blocks;
  bool has_offset;
  int later_passes;
  ptrdiff_t x_bytes;
  // Memory is read fastest as several steady streams. So whichever strip a pass multiplies, it
  // prefetches a little of all four, from the address `ahead` in the first.
  ptrdiff_t ahead, prefetch_step, strip_bytes;
};

// Adds a chunk's products to `Rows` rows of `out`. `load_codes(block, digit, j)` gives a vector.
template <Range R, int Step, int Rows, int Prefetches, typename Load>
SKIPSTONE_INLINE void add_products(Chunk& chunk, const uint8_t* x, float* out, Load load_codes) {
  constexpr int kSteps = kBlock / Step, kVectors = Step / 4;
  const ptrdiff_t x_bytes = chunk.x_bytes, prefetch_step = chunk.prefetch_step;
  const bool has_offset = chunk.has_offset;
  const ptrdiff_t strip_bytes = chunk.strip_bytes;
  ptrdiff_t ahead = chunk.ahead;
  const auto row = [&](int r) { return reinterpret_cast<const Activations*>(x + r * x_bytes); };
  const auto for_each_row = [](auto body) SKIPSTONE_INLINE_LAMBDA {
    SKIPSTONE_UNROLL for (int r = 0; r < Rows; ++r) body(r);
  };

  // If these are inside a loop that is not unrolled, GCC 12 gives their memory to a temporary.
  I sums[Rows], totals[Rows];
  for (int block = 0, blocks = chunk.blocks; block < blocks; ++block, x += sizeof(Activations)) {
    SKIPSTONE_UNROLL for (int i = 0; i < Prefetches; ++i, ahead += prefetch_step) {
      SKIPSTONE_UNROLL for (int c = 0; c < kTileStrips; ++c) {
        prefetch<1>(nullptr, ahead + c * strip_bytes);
      }
    }
    SKIPSTONE_UNROLL for (int step = 0; step < kSteps; ++step) {
      const int field = kSteps == 1 ? 0 : 1 + step;
      SKIPSTONE_UNROLL for (int digit = 0; digit < kDigits<R>; ++digit) {
        const bool from_zero = R == Range::kSmall || digit || (R == Range::kWide && !kByteOffset);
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
      if constexpr (Rows > 2) asm volatile("" ::: "memory");
    }
  }
  chunk.ahead = ahead;
}

template <int Bits, bool Table, Range R, int Step, int Rows, bool Keep>
__attribute__((noinline)) void first_pass(Chunk& chunk, const uint8_t* x, float* out) {
  const uint8_t *stored = chunk.codes, *table = chunk.table;
  const auto unpack = [&](int block, int digit, int j) SKIPSTONE_INLINE_LAMBDA {
    I codes = load_block_codes<Bits>(stored + block * Bits * kVectorBytes, j);
    if constexpr (Table) codes = lookup_bytes(table, codes);
    if constexpr (R == Range::kWide && !kByteOffset) codes = add_bytes(codes, splat_byte(128));
    if constexpr (kDigits<R> == 2) {
      constexpr int kLow = kLowBits<Step>;
      codes = digit ? bit_field(codes, kLow, 0) : bit_field(codes, 8 - kLow, kLow);
    }
    if constexpr (Keep) store_int(&chunk.bytes[block][digit][j], codes);
    return codes;
  };
  add_products<R, Step, Rows, prefetches(true)>(chunk, x, out, unpack);
}

template <Range R, int Step, int Rows>
__attribute__((noinline)) void later_pass(Chunk& chunk, const uint8_t* x, float* out) {
  const auto unpacked = [&](int block, int digit, int j) SKIPSTONE_INLINE_LAMBDA {
    return load_int(&chunk.bytes[block][digit][j]);
  };
  add_products<R, Step, Rows, prefetches(false)>(chunk, x, out, unpacked);
}

template <int Bits, bool Table, Range R, int Step>
void add_chunk(Chunk& chunk, const uint8_t* x, int rows, float* out) {
  constexpr Heights kHeights = heights_of(Bits, R);
  if constexpr (kHeights.only > 0) {
    if (rows <= kHeights.only) {
      return with_tile_rows<kHeights.only>(
          rows, [&]<int Rows>() { first_pass<Bits, Table, R, Step, Rows, false>(chunk, x, out); });
    }
  }
  first_pass<Bits, Table, R, Step, kHeights.first, true>(chunk, x, out);
  for (int row = kHeights.first, left = chunk.later_passes; left > 0; --left) {
    const int height = ceil_div(rows - row, left);
    with_tile_rows<kHeights.later>(height, [&]<int Rows>() {
      later_pass<R, Step, Rows>(chunk, x + row * chunk.x_bytes, out + row * kTile);
    });
    row += height;
  }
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

// Multiplies one strip, from its first chunk to its last.
class StripCursor {
 public:
  StripCursor(const blocks::Strip* strips, int index, int depth, int rows)
      : format_(strips[index].format), data_(strips[index].data), index_(index), rows_(rows) {
    if (!format_) return;
    unpack_scales_ = choose_scale_decoder(*format_);
    add_chunk_ = choose_decoder(*format_);
    layout_ = format_->chunk(kChunk);
    strip_bytes_ = format_->strip_bytes(depth);
    lead_bytes_ = layout_.bytes * 3 / 2;
    const Heights heights = heights_of(format_->bits, format_->range);
    later_passes_ = rows <= heights.only ? 0 : ceil_div(rows - heights.first, heights.later);
    const int per_block = prefetches(true) + later_passes_ * prefetches(false);
    prefetch_step_ = ceil_div(layout_.bytes, per_block * kChunk / kBlock * kTileStrips);
  }

  SKIPSTONE_INLINE void add_next(Chunk& chunk, int inputs, const uint8_t* x, float* sums) {
    if (!format_) return;
    const Format& f = *format_;
    if (inputs < kChunk) {
      layout_ = f.chunk(inputs);
      unpack_scales_ = unpack_scales;
    }
    unpack_scales_(f, layout_, data_ + done_, chunk.blocks << (f.step < kBlock), chunk);
    chunk.codes = data_ + done_ + layout_.codes;
    chunk.table = f.table;
    chunk.has_offset = f.has_offset();
    chunk.later_passes = later_passes_;
    // Each strip's turn prefetches a quarter of a chunk. Past the end of the strips, the streams
    // go on in the next tile. These are only guesses if the tile mixes formats.
    const ptrdiff_t ahead = done_ + lead_bytes_ + index_ * layout_.bytes / kTileStrips;
    const int strips_on = (ahead < strip_bytes_ ? 0 : kTileStrips - 1) - index_;
    chunk.ahead = reinterpret_cast<intptr_t>(data_) + strips_on * strip_bytes_ + ahead;
    chunk.prefetch_step = prefetch_step_;
    chunk.strip_bytes = strip_bytes_;
    done_ += layout_.bytes;
    add_chunk_(chunk, x, rows_, sums + index_ * kLanes);
  }

 private:
  const Format* format_;
  const uint8_t* data_;
  int index_, rows_;
  UnpackScales unpack_scales_;
  AddChunk add_chunk_;
  ChunkLayout layout_;
  int later_passes_;
  ptrdiff_t done_ = 0, strip_bytes_, lead_bytes_, prefetch_step_;
};

}  // namespace

void matmul_blocks(const MatmulArgs& args, int tile, int first_row, int rows) {
  const auto cursor = [&](int index) {
    return StripCursor(args.strips + tile * kTileStrips, index, args.depth, rows);
  };
  StripCursor strips[kTileStrips] = {cursor(0), cursor(1), cursor(2), cursor(3)};
  alignas(kVectorBytes) float sums[kBandRows * kTile];
  for (int i = 0; i < rows * kTile; i += kLanes) store(sums + i, splat(0));

  Chunk chunk;
  chunk.x_bytes = blocks::activation_bytes(args.depth);
  for (int start = 0; start < args.depth; start += kChunk) {
    const int inputs = min_int(kChunk, args.depth - start);
    const uint8_t* x = args.x + first_row * chunk.x_bytes + start / kBlock * sizeof(Activations);
    chunk.blocks = inputs / kBlock;
    for (StripCursor& strip : strips) strip.add_next(chunk, inputs, x, sums);
  }
  for (int r = 0; r < rows; ++r) {
    F v[kTileStrips];
    SKIPSTONE_UNROLL for (int c = 0; c < kTileStrips; ++c) v[c] =
        load(sums + r * kTile + c * kLanes);
    apply_epilogue(args, tile, first_row + r, v);
  }
}

}  // namespace skipstone::SKIPSTONE_ISA
