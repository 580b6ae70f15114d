#include "ops/attention.h"

#include <algorithm>
#include <cstring>

#include "runtime/exact_math.h"

namespace skipstone {
namespace {

// Rows of a span that lie in one page, and see the same blocks.
struct Piece {
  const Span* span;
  int row, position, length;
  int first_block, end_block;
};

std::vector<Piece> cut_pieces(const Batch& batch, const Attention& attention) {
  const auto first_block = [&](int at) { return attention.horizon(at) / kv::kBlockTokens; };
  std::vector<Piece> pieces;
  int row = 0;
  for (const Span& span : batch.spans) {
    for (int position = span.start, end = position + span.length; position < end;) {
      int length = least(end, round_up(position + 1, kv::kPageTokens)) - position;
      while (first_block(position + length - 1) != first_block(position)) --length;
      pieces.push_back(
          {&span, row, position, length, first_block(position), position / kv::kBlockTokens + 1});
      row += length;
      position += length;
    }
  }
  return pieces;
}

// Copies a head out of a row, padded with zeros.
void read_head(const float* row, int head, const KVCache& cache, float* out) {
  std::copy_n(row + head * cache.head_dim, cache.head_dim, out);
  std::fill(out + cache.head_dim, out + cache.shape.dim, 0.0f);
}

// Some blocks of one piece under one KV head. If they are not all its blocks, there is just one,
// and its partial results wait at `staged` to be merged.
struct Task {
  const Piece* piece;
  int head, first_block, end_block;
  ptrdiff_t staged = -1;
};

}  // namespace

size_t KVCache::page_bytes(int layers, int heads, int head_dim, int code_bytes) {
  return static_cast<size_t>(layers) * heads *
         kv::Shape{round_up(head_dim, kLanes), code_bytes}.chunk_bytes();
}

KVCache::KVCache(int pages, int layers, int heads, int head_dim, int code_bytes)
    : pages(pages),
      layers(layers),
      heads(heads),
      head_dim(head_dim),
      shape{round_up(head_dim, kLanes), code_bytes},
      page_bytes_(page_bytes(layers, heads, head_dim, code_bytes)),
      memory_(pages * page_bytes_ + kv::kOverreadBytes) {}

void KVCache::copy_page(int from, int to) {
  std::memmove(chunk(to, 0, 0), chunk(from, 0, 0), page_bytes_);
}

void Rope::prepare(const Batch& batch) {
  const size_t n = frequencies_.size();
  waves_.resize(batch.rows() * 2 * n);
  float* waves = waves_.data();
  for (const Span& span : batch.spans) {
    for (int position = span.start; position < span.start + span.length; ++position) {
      for (size_t i = 0; i < n; ++i) {
        // The angle is rounded to a float first, as it was when the model was trained.
        const auto [sin, cos] = exact::sincos(static_cast<float>(position) * frequencies_[i]);
        waves[i] = static_cast<float>(cos) * factor_;
        waves[n + i] = static_cast<float>(sin) * factor_;
      }
      waves += 2 * n;
    }
  }
}

void Rope::turn(int row, float* head) const {
  const size_t n = frequencies_.size();
  const float *cos = waves_.data() + row * 2 * n, *sin = cos + n;
  for (size_t i = 0; i < n; ++i) {
    const float a = head[i], b = head[n + i];
    head[i] = a * cos[i] - b * sin[i];
    head[n + i] = b * cos[i] + a * sin[i];
  }
}

void Attention::store(Runtime& runtime, const Batch& batch, const Rope& rope, const Buffer& qkv,
                      KVCache& cache) const {
  const std::vector<Piece> pieces = cut_pieces(batch, *this);
  const int tasks = static_cast<int>(pieces.size()) * cache.heads;
  runtime.run(tasks, 2 * cache.shape.dim, [&](int task, float* key) {
    const Piece& piece = pieces[task / cache.heads];
    const int head = task % cache.heads;
    float* value = key + cache.shape.dim;
    uint8_t* chunk = cache.chunk(piece.span->pages[piece.position / kv::kPageTokens], layer, head);
    for (int i = 0; i < piece.length; ++i) {
      read_head(qkv.row(piece.row + i) + key_column, head, cache, key);
      read_head(qkv.row(piece.row + i) + value_column, head, cache, value);
      rope.turn(piece.row + i, key);
      runtime.kernels.store_kv(key, value, cache.shape, piece.position % kv::kPageTokens + i,
                               chunk);
    }
  });
}

void Attention::attend(Runtime& runtime, const Batch& batch, const Rope& rope, const Buffer& qkv,
                       const KVCache& cache, const Buffer& out) const {
  const Kernels& kernels = runtime.kernels;
  const int dim = cache.shape.dim, group = query_heads / cache.heads,
            partial = kv::partial_floats(dim);
  const std::vector<Piece> pieces = cut_pieces(batch, *this);

  // A few rows with a long past are too few tasks to share evenly, so there each block is one.
  const bool few = static_cast<int>(pieces.size()) * cache.heads < 8 * runtime.pool.threads();
  std::vector<Task> tasks, merges;
  size_t staged_floats = 0;
  for (int head = 0; head < cache.heads; ++head) {
    for (const Piece& piece : pieces) {
      Task whole{&piece, head, piece.first_block, piece.end_block};
      if (!few || piece.first_block + 1 == piece.end_block) {
        tasks.push_back(whole);
        continue;
      }
      whole.staged = static_cast<ptrdiff_t>(staged_floats);
      merges.push_back(whole);
      for (int block = piece.first_block; block < piece.end_block; ++block) {
        tasks.push_back({&piece, head, block, block + 1, static_cast<ptrdiff_t>(staged_floats)});
        staged_floats += piece.length * group * partial;
      }
    }
  }
  float* staging = runtime.staging.reserve<float>(staged_floats);

  const auto list_chunks = [&](const Task& task, int block, const uint8_t** chunks) {
    const int last_page = task.piece->position / kv::kPageTokens;
    for (int i = 0; i < kv::kBlockPages; ++i) {
      const int page = task.piece->span->pages[least(block * kv::kBlockPages + i, last_page)];
      chunks[i] = cache.chunk(page, layer, task.head);
    }
  };
  const auto write_out = [&](const Task& task, const float* totals) {
    for (int r = 0; r < task.piece->length * group; ++r, totals += partial) {
      float* y =
          out.row(task.piece->row + r / group) + (task.head * group + r % group) * cache.head_dim;
      const float inverse = 1.0f / totals[dim + 1];
      for (int i = 0; i < cache.head_dim; ++i) y[i] = totals[i] * inverse;
    }
  };

  const int most_rows = kv::kPageTokens * group;
  const size_t scratch_floats = most_rows * (2 * partial + dim / 2 + 3) + dim;
  runtime.run(static_cast<int>(tasks.size()), scratch_floats, [&](int index, float* scratch) {
    const Task& task = tasks[index];
    const Piece& piece = *task.piece;
    const int rows = piece.length * group;
    float *head = scratch, *totals = head + dim, *later = totals + rows * partial;
    float* scales = later + rows * partial;
    int *starts = reinterpret_cast<int*>(scales + rows), *lengths = starts + rows;
    auto* queries = reinterpret_cast<int16_t*>(lengths + rows);
    if (task.staged >= 0) totals = staging + task.staged;

    for (int r = 0; r < rows; ++r) {
      read_head(qkv.row(piece.row + r / group), task.head * group + r % group, cache, head);
      rope.turn(piece.row + r / group, head);
      scales[r] = kernels.round_query(head, cache.shape, queries + r * dim) * (scale * kLog2E);
    }
    for (int block = task.first_block; block < task.end_block; ++block) {
      const uint8_t* chunks[2 * kv::kBlockPages];
      list_chunks(task, block, chunks);
      const Task& next = tasks[least(index + 1, static_cast<int>(tasks.size()) - 1)];
      if (block + 1 < task.end_block)
        list_chunks(task, block + 1, chunks + kv::kBlockPages);
      else
        list_chunks(next, next.first_block, chunks + kv::kBlockPages);
      for (int i = 0; i < piece.length; ++i) {
        const int position = piece.position + i, base = block * kv::kBlockTokens;
        std::fill_n(starts + i * group, group, std::max(horizon(position) - base, 0));
        std::fill_n(lengths + i * group, group, least(position + 1 - base, kv::kBlockTokens));
      }
      const bool opening = block == task.first_block;
      kernels.attend_block(
          {cache.shape, rows, queries, scales, lengths, chunks, opening ? totals : later, starts});
      if (!opening) kernels.merge_partials(later, rows, dim, totals);
    }
    if (task.staged < 0) write_out(task, totals);
  });

  runtime.pool.run(static_cast<int>(merges.size()), [&](int index, int) {
    const Task& task = merges[index];
    const int rows = task.piece->length * group;
    float* totals = staging + task.staged;
    for (int block = 1; block < task.end_block - task.first_block; ++block) {
      kernels.merge_partials(totals + static_cast<size_t>(block) * rows * partial, rows, dim,
                             totals);
    }
    write_out(task, totals);
  });
}

}  // namespace skipstone
