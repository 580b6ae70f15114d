// The paged KV cache, and causal attention with rotary positions over it.
#pragma once

#include <algorithm>
#include <vector>

#include "ops/batch.h"
#include "runtime/runtime.h"

namespace skipstone {

// Pages of kv::kPageTokens positions. A page holds all layers, so that it is one run of memory.
class KVCache {
 public:
  KVCache(int pages, int layers, int heads, int head_dim, int code_bytes = 2);
  static size_t page_bytes(int layers, int heads, int head_dim, int code_bytes = 2);

  uint8_t* head_page(int page, int layer, int head) const {
    return memory_.data() + page * page_bytes_ +
           static_cast<size_t>(layer * heads + head) * shape.head_page_bytes();
  }
  void copy_page(int from, int to);

  const int pages, layers, heads, head_dim;
  const kv::Shape shape;

 private:
  size_t page_bytes_;
  MappedMemory memory_;
};

// RoPE: rotates dimension i of a head with dimension i + n, for n frequencies, and leaves the rest.
class Rope {
 public:
  Rope(std::vector<float> frequencies, float factor)
      : frequencies_(std::move(frequencies)), factor_(factor) {}

  int width() const { return 2 * static_cast<int>(frequencies_.size()); }
  // Computes each row's angles, once for all layers.
  void prepare(const Batch& batch);
  void apply(int row, float* head) const;

 private:
  std::vector<float> frequencies_;
  float factor_;
  std::vector<float> cos_sin_;  // For each row, the cosines and then the sines.
};

struct Attention {
  int layer, query_heads;
  float scale;
  // Where keys and values start in a row of `qkv`. Queries start at 0.
  int key_column, value_column;
  int window = 0;          // Sliding window, including the row's own position. 0 for none.
  int first_position = 0;  // Earlier positions are visible only to themselves.

  int first_visible(int position) const {
    return std::max(window ? position + 1 - window : 0, std::min(first_position, position));
  }

  void store_kv(Runtime& runtime, const Batch& batch, const Rope& rope, const Buffer& qkv,
                KVCache& cache) const;
  void attend(Runtime& runtime, const Batch& batch, const Rope& rope, const Buffer& qkv,
              const KVCache& cache, const Buffer& out) const;
};

}  // namespace skipstone
