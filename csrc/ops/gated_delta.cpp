#include "ops/gated_delta.h"

#include <algorithm>

#include "runtime/require.h"

namespace skipstone {
namespace {

// A state takes in a long span in runs of this many rows, whose inputs stay in cache.
constexpr int kRunRows = 64;
constexpr int kMostRows = kRunRows + StateCache::kMostPending;

size_t journal_floats(DeltaShape shape) {
  return static_cast<size_t>(shape.taps - 1 + StateCache::kMostPending) * shape.row_floats();
}

}  // namespace

size_t StateCache::slot_bytes(int layers, int heads, DeltaShape shape) {
  for (int size : {layers, heads, shape.key_dim, shape.value_dim, shape.taps}) {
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
  memory_ = Pages(slots * slot_floats_ * sizeof(float));
}

// The states come first, so that a thread reads one head's after another's as one stream.
float* StateCache::state(int slot, int layer, int head) const {
  return memory_.data<float>() + slot * slot_floats_ +
         static_cast<size_t>(layer * heads + head) * shape.state_floats();
}

float* StateCache::journal(int slot, int layer, int head) const {
  return state(slot, layers, 0) + (layer * heads + head) * journal_floats(shape);
}

void StateCache::copy(Runtime& runtime, int from, int to, int pending) {
  require(least(from, to) >= 0 && std::max(from, to) < slots && from != to,
          "there is no such slot");
  require(pending >= 0 && pending <= kMostPending, "a journal has no such row");
  const Runtime::Turn turn(runtime);
  runtime.pool.run(layers * heads, [&](int task, int) {
    const int layer = task / heads, head = task % heads;
    std::copy_n(state(from, layer, head), shape.state_floats(), state(to, layer, head));
    std::copy_n(journal(from, layer, head), (shape.taps - 1 + pending) * shape.row_floats(),
                journal(to, layer, head));
  });
}

void StateCache::check(const Span& span) const {
  const Recurrence& r = span.recurrence;
  const int end = span.start + span.length;
  require(r.slot >= 0 && r.slot < slots, "there is no such slot");
  require(0 <= r.from && r.from <= span.start && span.start <= r.to && r.to <= end,
          "a state's positions are out of order");
  require(std::max(span.start - r.from, end - r.to) <= kMostPending, "a journal is too long");
  int last = r.from;
  for (const auto& [position, slot] : r.snapshots) {
    require(slot >= 0 && slot < slots && slot != r.slot, "there is no such slot");
    require(last < position && position <= r.to, "a state's positions are out of order");
    last = position;
  }
}

template <typename Copy>
void DeltaLayer::for_each_part(int head, Copy copy) const {
  const DeltaShape& shape = cache_.shape;
  const int key_head = head / (cache_.heads / key_heads_), all_keys = key_heads_ * shape.key_dim;
  copy(key_head * shape.key_dim, 0, shape.key_dim);
  copy(all_keys + key_head * shape.key_dim, shape.keys(), shape.key_dim);
  copy(2 * all_keys + head * shape.value_dim, 2 * shape.keys(), shape.value_dim);
}

DeltaLayer::DeltaLayer(const StateCache& cache, int layer, int key_heads, Columns columns,
                       const Weights& w)
    : cache_(cache),
      layer_(layer),
      key_heads_(key_heads),
      columns_(columns),
      log_rates_(w.log_rates.begin(), w.log_rates.end()),
      step_biases_(w.step_biases.begin(), w.step_biases.end()),
      gain_(w.gain.begin(), w.gain.end()),
      norm_eps_(w.norm_eps) {
  const DeltaShape& shape = cache.shape;
  require(layer >= 0 && layer < cache.layers, "the cache has no such layer");
  require(key_heads > 0 && cache.heads % key_heads == 0, "the heads do not divide");
  for (int column : {columns.z, columns.b, columns.a}) {
    require(column >= 0 && column < 1 << 30, "a column is out of range");
  }
  const int64_t convolved = 2 * key_heads * shape.key_dim + outputs();
  require(std::ssize(w.filters) == convolved * shape.taps && std::ssize(gain_) == shape.value_dim &&
              std::ssize(log_rates_) == cache.heads && std::ssize(step_biases_) == cache.heads,
          "a vector has the wrong length");
  gain_.resize(shape.values());
  filters_.resize(static_cast<size_t>(cache.heads) * shape.taps * shape.channels());
  float* filter = filters_.data();
  for (int head = 0; head < cache.heads; ++head) {
    for (int tap = 0; tap < shape.taps; ++tap, filter += shape.channels()) {
      for_each_part(head, [&](size_t from, int to, int count) {
        for (int i = 0; i < count; ++i) filter[to + i] = w.filters[(from + i) * shape.taps + tap];
      });
    }
  }
}

int DeltaLayer::inputs() const {
  return std::max({2 * key_heads_ * cache_.shape.key_dim + outputs(), columns_.z + outputs(),
                   std::max(columns_.a, columns_.b) + cache_.heads});
}

void DeltaLayer::apply(Runtime& runtime, const Batch& batch, const Buffer& in,
                       const Buffer& out) const {
  const DeltaShape& shape = cache_.shape;
  std::vector<int> first_rows{0};
  for (const Span& span : batch.spans) first_rows.push_back(first_rows.back() + span.length);
  const int heads = cache_.heads, window = (shape.taps - 1 + kMostRows) * shape.row_floats();
  runtime.run(static_cast<int>(batch.spans.size()) * heads,
              window + shape.scratch_floats(kMostRows), [&](int task, float* scratch) {
                run_head(runtime.kernels, batch.spans[task / heads], first_rows[task / heads],
                         task % heads, in, out, scratch);
              });
}

void DeltaLayer::run_head(const Kernels& kernels, const Span& span, int first_row, int head,
                          const Buffer& in, const Buffer& out, float* scratch) const {
  const DeltaShape& shape = cache_.shape;
  const Recurrence& r = span.recurrence;
  const int stride = shape.row_floats(), history = shape.taps - 1, end = span.start + span.length;
  float* state = cache_.state(r.slot, layer_, head);
  float* journal = cache_.journal(r.slot, layer_, head);
  if (r.from == 0) {
    std::fill_n(state, shape.state_floats(), 0.0f);
    std::fill_n(journal, history * stride, 0.0f);
  }

  // The window holds the inputs of the positions from `at - history` up to `filled`.
  float* window = scratch;
  int at = r.from, filled = span.start;
  std::copy_n(journal, (history + filled - at) * stride, window);
  auto snapshot = r.snapshots.begin();
  for (bool last = at == end; !last;) {
    const bool due = snapshot != r.snapshots.end();
    const int kept_to = least(at + kRunRows, due ? snapshot->first : r.to);
    last = kept_to == r.to && (!due || r.to == end);
    const int stop = last ? end : kept_to;
    for (; filled < stop; ++filled) {
      const float* x = in.row(first_row + filled - span.start);
      float* row = window + (history + filled - at) * stride;
      std::fill_n(row, stride, 0.0f);
      for_each_part(head, [&](int from, int to, int n) { std::copy_n(x + from, n, row + to); });
      row[shape.channels()] = x[columns_.a + head];
      row[shape.channels() + 1] = x[columns_.b + head];
    }
    const int silent = clamp(span.start - at, 0, stop - at);
    const int row = first_row + std::max(at - span.start, 0), column = head * shape.value_dim;
    kernels.gated_delta({shape, filters_.data() + head * shape.taps * shape.channels(),
                         gain_.data(), log_rates_[head], step_biases_[head], norm_eps_, window,
                         stop - at, kept_to - at, silent, state, in.row(row) + columns_.z + column,
                         out.row(row) + column, in.stride, out.stride,
                         scratch + (history + kMostRows) * stride});
    const float* rest = window + (kept_to - at) * stride;
    at = kept_to;
    if (due && at == snapshot->first) {
      std::copy_n(state, shape.state_floats(), cache_.state(snapshot->second, layer_, head));
      std::copy_n(rest, history * stride, cache_.journal(snapshot->second, layer_, head));
      ++snapshot;
    }
    std::copy_n(rest, (history + filled - at) * stride, last ? journal : window);
  }
}

}  // namespace skipstone
