#include "ops/gated_delta.h"

#include <algorithm>

#include "runtime/require.h"

namespace skipstone {
namespace {

// A long span is processed in chunks of this many rows, whose inputs stay in cache.
constexpr int kChunkRows = 64;
constexpr int kMaxRows = kChunkRows + StateCache::kMaxPending;

size_t journal_floats(DeltaShape shape) {
  return static_cast<size_t>(shape.conv_width - 1 + StateCache::kMaxPending) * shape.row_floats();
}

}  // namespace

size_t StateCache::slot_bytes(int layers, int heads, DeltaShape shape) {
  for (int size : {layers, heads, shape.key_dim, shape.value_dim, shape.conv_width}) {
    require(size > 0 && size <= 4096, "the states' shape is out of range");
  }
  return sizeof(float) * layers * heads * (shape.state_floats() + journal_floats(shape));
}

StateCache::StateCache(int slots, int layers, int heads, DeltaShape shape)
    : slots(slots),
      layers(layers),
      heads(heads),
      shape(shape),
      slot_floats_(slot_bytes(layers, heads, shape) / sizeof(float)) {
  require(slots > 0 && slots <= 4096, "the number of slots is out of range");
  memory_ = MappedMemory(slots * slot_floats_ * sizeof(float));
}

// A slot holds all its states and then all its journals, so that states are read as one stream.
float* StateCache::state(int slot, int layer, int head) const {
  return memory_.data<float>() + slot * slot_floats_ +
         static_cast<size_t>(layer * heads + head) * shape.state_floats();
}

float* StateCache::journal(int slot, int layer, int head) const {
  return state(slot, layers, 0) + (layer * heads + head) * journal_floats(shape);
}

void StateCache::copy(Runtime& runtime, int from, int to, int pending) {
  require(min_int(from, to) >= 0 && std::max(from, to) < slots && from != to,
          "there is no such slot");
  require(pending >= 0 && pending <= kMaxPending, "the pending rows are out of range");
  const Runtime::Guard guard(runtime);
  runtime.pool.parallel_for(layers * heads, [&](int task, int) {
    const int layer = task / heads, head = task % heads;
    std::copy_n(state(from, layer, head), shape.state_floats(), state(to, layer, head));
    std::copy_n(journal(from, layer, head), (shape.conv_width - 1 + pending) * shape.row_floats(),
                journal(to, layer, head));
  });
}

void StateCache::check(const Span& span) const {
  const auto& [slot, from, to, snapshots] = span.state_update;
  const int end = span.start + span.length;
  require(slot >= 0 && slot < slots, "there is no such slot");
  require(0 <= from && from <= span.start && span.start <= to && to <= end,
          "a state's positions are out of order");
  require(std::max(span.start - from, end - to) <= kMaxPending, "too many rows are pending");
  int last = from;
  for (const auto& [position, target] : snapshots) {
    require(target >= 0 && target < slots && target != slot, "there is no such slot");
    require(last < position && position <= to, "a state's positions are out of order");
    last = position;
  }
}

template <typename Copy>
void GatedDeltaLayer::for_each_part(int head, Copy copy) const {
  const DeltaShape& shape = cache_.shape;
  const int key_head = head / (cache_.heads / key_heads_), all_keys = key_heads_ * shape.key_dim;
  copy(key_head * shape.key_dim, 0, shape.key_dim);
  copy(all_keys + key_head * shape.key_dim, shape.keys(), shape.key_dim);
  copy(2 * all_keys + head * shape.value_dim, 2 * shape.keys(), shape.value_dim);
}

GatedDeltaLayer::GatedDeltaLayer(const StateCache& cache, int layer, int key_heads, Columns columns,
                                 const Weights& w)
    : cache_(cache),
      layer_(layer),
      key_heads_(key_heads),
      columns_(columns),
      a_log_(w.a_log.begin(), w.a_log.end()),
      dt_bias_(w.dt_bias.begin(), w.dt_bias.end()),
      gain_(w.gain.begin(), w.gain.end()),
      norm_eps_(w.norm_eps) {
  const DeltaShape& shape = cache.shape;
  require(layer >= 0 && layer < cache.layers, "the cache has no such layer");
  require(key_heads > 0 && cache.heads % key_heads == 0, "the heads do not divide");
  for (int column : {columns.z, columns.b, columns.a}) {
    require(column >= 0 && column < 1 << 30, "a column is out of range");
  }
  const int64_t convolved = 2 * key_heads * shape.key_dim + outputs();
  require(std::ssize(w.conv_weights) == convolved * shape.conv_width &&
              std::ssize(gain_) == shape.value_dim && std::ssize(a_log_) == cache.heads &&
              std::ssize(dt_bias_) == cache.heads,
          "a vector has the wrong length");
  gain_.resize(shape.values());
  conv_weights_.resize(static_cast<size_t>(cache.heads) * shape.conv_width * shape.channels());
  float* out = conv_weights_.data();
  for (int head = 0; head < cache.heads; ++head) {
    for (int tap = 0, taps = shape.conv_width; tap < taps; ++tap, out += shape.channels()) {
      for_each_part(head, [&](size_t from, int to, int count) {
        for (int i = 0; i < count; ++i) out[to + i] = w.conv_weights[(from + i) * taps + tap];
      });
    }
  }
}

int GatedDeltaLayer::inputs() const {
  return std::max({2 * key_heads_ * cache_.shape.key_dim + outputs(), columns_.z + outputs(),
                   std::max(columns_.a, columns_.b) + cache_.heads});
}

void GatedDeltaLayer::apply(Runtime& runtime, const Batch& batch, const Buffer& in,
                            const Buffer& out) const {
  const DeltaShape& shape = cache_.shape;
  std::vector<int> first_rows{0};
  for (const Span& span : batch.spans) first_rows.push_back(first_rows.back() + span.length);
  const int heads = cache_.heads, window = (shape.conv_width - 1 + kMaxRows) * shape.row_floats();
  runtime.parallel_for(std::ssize(batch.spans) * heads, window + shape.scratch_floats(kMaxRows),
                       [&](int task, float* scratch) {
                         run_head(runtime.kernels, batch.spans[task / heads],
                                  first_rows[task / heads], task % heads, in, out, scratch);
                       });
}

void GatedDeltaLayer::run_head(const Kernels& kernels, const Span& span, int first_row, int head,
                               const Buffer& in, const Buffer& out, float* scratch) const {
  const DeltaShape& shape = cache_.shape;
  const StateUpdate& update = span.state_update;
  const int stride = shape.row_floats(), history = shape.conv_width - 1,
            end = span.start + span.length;
  float* state = cache_.state(update.slot, layer_, head);
  float* journal = cache_.journal(update.slot, layer_, head);
  if (update.from == 0) {
    std::fill_n(state, shape.state_floats(), 0.0f);
    std::fill_n(journal, history * stride, 0.0f);
  }

  // The window holds the inputs of the positions from `at - history` up to `filled`.
  float* window = scratch;
  int at = update.from, filled = span.start;
  std::copy_n(journal, (history + filled - at) * stride, window);
  auto snapshot = update.snapshots.begin();
  for (bool last = at == end; !last;) {
    const bool snapshot_due = snapshot != update.snapshots.end();
    const int commit_to = min_int(at + kChunkRows, snapshot_due ? snapshot->first : update.to);
    last = commit_to == update.to && (!snapshot_due || update.to == end);
    const int stop = last ? end : commit_to;
    for (; filled < stop; ++filled) {
      const float* x = in.row(first_row + filled - span.start);
      float* row = window + (history + filled - at) * stride;
      std::fill_n(row, stride, 0.0f);
      for_each_part(head, [&](int from, int to, int n) { std::copy_n(x + from, n, row + to); });
      row[shape.channels()] = x[columns_.a + head];
      row[shape.channels() + 1] = x[columns_.b + head];
    }
    const int replayed = clamp(span.start - at, 0, stop - at);
    const int row = first_row + std::max(at - span.start, 0), column = head * shape.value_dim;
    kernels.gated_delta({shape, conv_weights_.data() + head * shape.conv_width * shape.channels(),
                         gain_.data(), a_log_[head], dt_bias_[head], norm_eps_, window, stop - at,
                         commit_to - at, replayed, state, in.row(row) + columns_.z + column,
                         out.row(row) + column, in.stride, out.stride,
                         scratch + (history + kMaxRows) * stride});
    const float* rest = window + (commit_to - at) * stride;
    at = commit_to;
    if (snapshot_due && at == snapshot->first) {
      std::copy_n(state, shape.state_floats(), cache_.state(snapshot->second, layer_, head));
      std::copy_n(rest, history * stride, cache_.journal(snapshot->second, layer_, head));
      ++snapshot;
    }
    std::copy_n(rest, (history + filled - at) * stride, last ? journal : window);
  }
}

}  // namespace skipstone
