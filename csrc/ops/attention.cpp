#include "ops/attention.h"

#include <algorithm>
#include <numeric>

#include "runtime/exact_math.h"
#include "runtime/require.h"

namespace skipstone {
namespace {

// Query rows of one span that lie in one page and attend to the same blocks.
struct QueryTile {
  const Span* span;
  int row, position, length;
  int first_block, end_block;
  int last_page;  // That any of its rows sees.
};

int last_visible(const Batch& batch, int row, int position) {
  return position + (batch.lookahead.empty() ? 0 : batch.lookahead[row]);
}

std::vector<QueryTile> split_into_tiles(const Batch& batch, const Attention& attention) {
  const auto first_block = [&](int at) { return attention.first_visible(at) / kv::kBlockTokens; };
  std::vector<QueryTile> tiles;
  int row = 0;
  for (const Span& span : batch.spans) {
    for (int position = span.start, end = position + span.length; position < end;) {
      int length = min_int(end, round_up(position + 1, kv::kPageTokens)) - position;
      const auto last = [&](int i) { return last_visible(batch, row + i, position + i); };
      const int last_block = last(0) / kv::kBlockTokens;
      while (first_block(position + length - 1) != first_block(position) ||
             last(length - 1) / kv::kBlockTokens != last_block) {
        --length;
      }
      tiles.push_back({&span, row, position, length, first_block(position), last_block + 1,
                       last(length - 1) / kv::kPageTokens});
      row += length;
      position += length;
    }
  }
  return tiles;
}

// Copies a head out of a row, padded with zeros.
void read_head(const float* row, int head, int head_dim, float* out) {
  std::copy_n(row + head * head_dim, head_dim, out);
  std::fill(out + head_dim, out + round_up(head_dim, kLanes), 0.0f);
}

// Merges a sink into one row's totals, as a position whose value is zero.
void add_sink(const Kernels& kernels, float sink, int dim, float* totals) {
  alignas(64) float partial[kv::partial_floats(kv::kMaxHeadDim)];
  std::fill_n(partial, dim, 0.0f);
  partial[dim] = sink * kLog2E;
  partial[dim + 1] = 1;
  kernels.merge_partials(partial, 1, dim, totals);
}

// What a KV head's keys in a block are stored relative to; see `Attention::key_bias`.
void key_centre(const Attention& attention, const Rope& rope, int head, int head_dim, int block,
                float* out) {
  read_head(attention.key_bias.data(), head, head_dim, out);
  rope.apply_mean(block, out);
}

// In double, since it may be 10^5 where the scores that it is added to differ by 1.
double dot(const float* a, const float* b, int dim) {
  double sums[kLanes] = {};
  for (int i = 0; i < dim; i += kLanes) {
    for (int j = 0; j < kLanes; ++j) sums[j] += double{a[i + j]} * b[i + j];
  }
  return std::accumulate(sums, sums + kLanes, 0.0);
}

// One query tile and KV head, over all its blocks or, if split, just one. A split task leaves its
// partial results at `partials_offset` in the workspace, to be merged.
struct Task {
  const QueryTile* tile;
  int head, first_block, end_block;
  ptrdiff_t partials_offset = -1;
};

}  // namespace

Rope::Rope(std::vector<float> frequencies, float factor, std::vector<int> axes)
    : frequencies_(std::move(frequencies)), factor_(factor), axes_(std::move(axes)) {
  require(axes_.empty() || axes_.size() == frequencies_.size(), "each frequency needs an axis");
  for (int axis : axes_) require(axis >= 0 && axis < kRopeAxes, "there is no such axis");
}

void Rope::prepare(const Batch& batch) {
  const size_t n = frequencies_.size();
  cos_sin_.resize(batch.rows() * 2 * n);
  float* cos_sin = cos_sin_.data();
  const bool by_axis = !axes_.empty() && !batch.rope_positions.empty();
  int row = 0;
  for (const Span& span : batch.spans) {
    add_block_means(ceil_div(span.start + span.length, kv::kBlockTokens));
    for (int position = span.start; position < span.start + span.length; ++position, ++row) {
      for (size_t i = 0; i < n; ++i) {
        const int steps = by_axis ? batch.rope_positions[row][axes_[i]] : position;
        // The angle is rounded to a float first, as it was when the model was trained.
        const auto [sin, cos] = exact::sincos(static_cast<float>(steps) * frequencies_[i]);
        cos_sin[i] = static_cast<float>(cos) * factor_;
        cos_sin[n + i] = static_cast<float>(sin) * factor_;
      }
      cos_sin += 2 * n;
    }
  }
}

void Rope::add_block_means(int blocks) {
  const size_t n = frequencies_.size();
  for (size_t at = block_means_.size(); at < blocks * 2 * n; at += 2 * n) {
    const double middle = (at / (2 * n) + 0.5) * kv::kBlockTokens - 0.5;
    block_means_.resize(at + 2 * n);
    for (size_t i = 0; i < n; ++i) {
      // The mean of points spaced evenly on an arc lies towards its middle, at this radius.
      const double half = frequencies_[i] / 2.0, step = exact::sincos(half).sin;
      const double radius =
          step ? exact::sincos(half * kv::kBlockTokens).sin / (kv::kBlockTokens * step) : 1;
      const auto [sin, cos] = exact::sincos(middle * frequencies_[i]);
      block_means_[at + i] = static_cast<float>(cos * radius) * factor_;
      block_means_[at + n + i] = static_cast<float>(sin * radius) * factor_;
    }
  }
}

void Rope::apply(int row, float* head) const { rotate(cos_sin_.data() + row * width(), head); }

void Rope::apply_mean(int block, float* head) const {
  rotate(block_means_.data() + block * width(), head);
}

void Rope::rotate(const float* cos_sin, float* head) const {
  const size_t n = frequencies_.size();
  const float *cos = cos_sin, *sin = cos + n;
  for (size_t i = 0; i < n; ++i) {
    const float a = head[i], b = head[n + i];
    head[i] = a * cos[i] - b * sin[i];
    head[n + i] = b * cos[i] + a * sin[i];
  }
}

void Attention::store_kv(Runtime& runtime, const Batch& batch, const Rope& rope, const Buffer& qkv,
                         KVCache& cache) const {
  const std::vector<QueryTile> tiles = split_into_tiles(batch, *this);
  const int heads = cache.layers[layer].heads, head_dim = cache.layers[layer].head_dim;
  const kv::Shape shape = cache.shape(layer);
  const int tasks = static_cast<int>(tiles.size()) * heads;
  runtime.parallel_for(tasks, 3 * shape.dim, [&](int task, float* key) {
    const QueryTile& tile = tiles[task / heads];
    const int head = task % heads, slot = tile.position % kv::kPageTokens;
    float *value = key + shape.dim, *centre = value + shape.dim;
    const bool centred = !key_bias.empty();
    if (centred) key_centre(*this, rope, head, head_dim, tile.position / kv::kBlockTokens, centre);
    uint8_t* out = cache.head_page(tile.span->pages[tile.position / kv::kPageTokens], layer, head);
    for (int i = 0; i < tile.length; ++i) {
      read_head(qkv.row(tile.row + i) + key_column, head, head_dim, key);
      read_head(qkv.row(tile.row + i) + value_column, head, head_dim, value);
      rope.apply(tile.row + i, key);
      if (centred) std::transform(key, key + head_dim, centre, key, std::minus{});
      runtime.kernels.store_kv(key, value, shape, slot + i, out);
    }
  });
}

void Attention::attend(Runtime& runtime, const Batch& batch, const Rope& rope, const Buffer& qkv,
                       const KVCache& cache, const Buffer& out) const {
  const Kernels& kernels = runtime.kernels;
  const int heads = cache.layers[layer].heads, head_dim = cache.layers[layer].head_dim;
  const kv::Shape shape = cache.shape(layer);
  const int dim = shape.dim, group = query_heads / heads, stride = kv::partial_floats(dim);
  const std::vector<QueryTile> tiles = split_into_tiles(batch, *this);

  // Decoding a few long sequences gives too few tasks, so split them by block (flash-decoding).
  const bool split_kv = static_cast<int>(tiles.size()) * heads < 8 * runtime.pool.threads();
  std::vector<Task> tasks, merges;
  ptrdiff_t used = 0;
  for (int head = 0; head < heads; ++head) {
    for (const QueryTile& tile : tiles) {
      Task whole{&tile, head, tile.first_block, tile.end_block};
      if (!split_kv || tile.first_block + 1 == tile.end_block) {
        tasks.push_back(whole);
        continue;
      }
      whole.partials_offset = used;
      merges.push_back(whole);
      for (int block = tile.first_block; block < tile.end_block; ++block) {
        tasks.push_back({&tile, head, block, block + 1, used});
        used += tile.length * group * stride;
      }
    }
  }
  float* workspace = runtime.workspace.reserve<float>(used);

  // A page that no row of the tile sees is masked, so the nearest one that is seen stands in.
  const auto gather_pages = [&](const Task& task, int block, const uint8_t** head_pages) {
    const int first_page = first_visible(task.tile->position) / kv::kPageTokens;
    for (int i = 0; i < kv::kBlockPages; ++i) {
      const int index = std::clamp(block * kv::kBlockPages + i, first_page, task.tile->last_page);
      head_pages[i] = cache.head_page(task.tile->span->pages[index], layer, task.head);
    }
  };
  const auto write_out = [&](const Task& task, float* totals) {
    for (int r = 0; r < task.tile->length * group; ++r, totals += stride) {
      const int query_head = task.head * group + r % group;
      if (!sinks.empty()) add_sink(kernels, sinks[query_head], dim, totals);
      float* y = out.row(task.tile->row + r / group) + query_head * head_dim;
      const float inverse = 1.0f / totals[dim + 1];
      for (int i = 0; i < head_dim; ++i) y[i] = totals[i] * inverse;
    }
  };

  const int max_rows = kv::kPageTokens * group;
  // Centred keys need each query in floats, after its codes are made.
  const int head_stride = key_bias.empty() ? 0 : dim;
  const size_t scratch_floats = max_rows * (2 * stride + dim / 2 + 3 + head_stride) + dim;
  runtime.parallel_for(std::ssize(tasks), scratch_floats, [&](int index, float* scratch) {
    const Task& task = tasks[index];
    const QueryTile& tile = *task.tile;
    const int rows = tile.length * group;
    float *centre = scratch + rows * head_stride, *totals = centre + dim,
          *partials = totals + rows * stride;
    float* scales = partials + rows * stride;
    int *starts = reinterpret_cast<int*>(scales + rows), *lengths = starts + rows;
    auto* queries = reinterpret_cast<int16_t*>(lengths + rows);
    if (task.partials_offset >= 0) totals = workspace + task.partials_offset;

    for (int r = 0; r < rows; ++r) {
      float* head = scratch + r * head_stride;
      read_head(qkv.row(tile.row + r / group), task.head * group + r % group, head_dim, head);
      rope.apply(tile.row + r / group, head);
      scales[r] = kernels.quantize_query(head, shape, queries + r * dim) * (scale * kLog2E);
    }
    for (int block = task.first_block; block < task.end_block; ++block) {
      const uint8_t* head_pages[2 * kv::kBlockPages];
      gather_pages(task, block, head_pages);
      const bool more = block + 1 < task.end_block;
      const Task& next = more ? task : tasks[min_int(index + 1, std::ssize(tasks) - 1)];
      gather_pages(next, more ? block + 1 : next.first_block, head_pages + kv::kBlockPages);
      for (int i = 0; i < tile.length; ++i) {
        const int position = tile.position + i, base = block * kv::kBlockTokens;
        std::fill_n(starts + i * group, group, std::max(first_visible(position) - base, 0));
        const int end = last_visible(batch, tile.row + i, position) + 1;
        std::fill_n(lengths + i * group, group, min_int(end - base, kv::kBlockTokens));
      }
      const bool is_first = block == task.first_block;
      float* result = is_first ? totals : partials;
      kernels.attend_block(
          {shape, rows, queries, scales, lengths, head_pages, result, starts, softcap * kLog2E});
      if (!key_bias.empty()) {  // Adding to all of a block's scores changes only the largest.
        key_centre(*this, rope, task.head, head_dim, block, centre);
        for (int r = 0; r < rows; ++r) {
          const double shift = dot(scratch + r * dim, centre, dim) * (scale * kLog2E);
          result[r * stride + dim] = static_cast<float>(result[r * stride + dim] + shift);
        }
      }
      if (!is_first) kernels.merge_partials(partials, rows, dim, totals);
    }
    if (task.partials_offset < 0) write_out(task, totals);
  });

  runtime.pool.parallel_for(std::ssize(merges), [&](int index, int) {
    const Task& task = merges[index];
    const int rows = task.tile->length * group;
    float* totals = workspace + task.partials_offset;
    for (int block = 1; block < task.end_block - task.first_block; ++block) {
      kernels.merge_partials(totals + static_cast<size_t>(block) * rows * stride, rows, dim,
                             totals);
    }
    write_out(task, totals);
  });
}

}  // namespace skipstone
