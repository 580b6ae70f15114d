// Gated DeltaNet layers, and the cache that holds their recurrent states between passes.
#pragma once

#include <span>
#include <vector>

#include "ops/batch.h"
#include "runtime/runtime.h"

namespace skipstone {

// A slot holds a state and a journal for each layer and head. The journal has the last committed
// inputs, which the convolution needs, and then the inputs of the pending (uncommitted) rows.
class StateCache {
 public:
  static constexpr int kMaxPending = 16;

  StateCache(int slots, int layers, int heads, DeltaShape shape);
  static size_t slot_bytes(int layers, int heads, DeltaShape shape);

  float* state(int slot, int layer, int head) const;
  float* journal(int slot, int layer, int head) const;
  void copy(Runtime& runtime, int from, int to, int pending);
  void check(const Span& span) const;

  const int slots, layers, heads;
  const DeltaShape shape;

 private:
  size_t slot_floats_;
  MappedMemory memory_;
};

class GatedDeltaLayer {
 public:
  // Where each starts in an input row, which begins with all queries, all keys and all values.
  struct Columns {
    int z, b, a;
  };
  struct Weights {
    std::span<const float> conv_weights;    // [channel of the input][tap]
    std::span<const float> a_log, dt_bias;  // [heads]
    std::span<const float> gain;            // [value_dim]
    float norm_eps;
  };

  // Consecutive value heads share a key head. The weights are copied.
  GatedDeltaLayer(const StateCache& cache, int layer, int key_heads, Columns columns,
                  const Weights&);

  const StateCache& cache() const { return cache_; }
  int inputs() const;  // The floats that it reads of each row.
  int outputs() const { return cache_.heads * cache_.shape.value_dim; }
  void apply(Runtime& runtime, const Batch& batch, const Buffer& in, const Buffer& out) const;

 private:
  // Calls `copy(column of the input, column of the head's row, count)` for q, k and v.
  template <typename Copy>
  void for_each_part(int head, Copy copy) const;
  void run_head(const Kernels& kernels, const Span& span, int first_row, int head, const Buffer& in,
                const Buffer& out, float* scratch) const;

  const StateCache& cache_;
  int layer_, key_heads_;
  Columns columns_;
  std::vector<float> conv_weights_, a_log_, dt_bias_, gain_;
  float norm_eps_;
};

}  // namespace skipstone
