// A mixture of experts: adds to each row the weighted outputs of its router's top-k gated MLPs.
//
// Order: tied scores go to the lower id, and a row's experts are summed in id order. Each matmul is
// a `Linear`, so which other rows chose an expert changes no bit.
#pragma once

#include <span>
#include <vector>

#include "ops/batch.h"
#include "ops/linear.h"
#include "quantize/hessian.h"

namespace skipstone {

class Moe {
 public:
  // Empty, or one for `gate_up` and then one for each expert's `down`.
  using Observers = std::vector<Observer*>;

  // `gate_up` stacks all the experts, each in the same number of whole tiles, so that a row is
  // quantized once for all of them. With `renormalize`, the router's softmax covers only the top k.
  // The layers must outlive this object.
  Moe(const Linear& gate_up, std::vector<const Linear*> downs, int top_k, bool renormalize);

  int num_experts() const { return static_cast<int>(downs_.size()); }
  const Linear& gate_up() const { return gate_up_; }
  const Linear& down(int expert) const { return *downs_[expert]; }

  // y += MoE(x), routed by the logits in `scores`. `y` may be `x`.
  void apply(Runtime& runtime, const Buffer& x, const Buffer& scores, int rows, const Buffer& y,
             const Observers& observers = {}) const;

 private:
  // One of a row's experts. `slot` is its index once all assignments are sorted by expert and row.
  struct Assignment {
    int expert, slot;
    float weight;
  };
  // Consecutive slots of one expert, which are multiplied by a tile of its weights together.
  struct Band {
    int expert, first, rows;
  };

  void route(const Kernels& kernels, const float* scores, float* scratch, Assignment* out) const;
  std::vector<Band> assign_slots(std::span<Assignment> assignments) const;
  void apply_chunk(Runtime& runtime, const Buffer& x, const Buffer& scores, int first, int rows,
                   const Buffer& y, const Observers& observers) const;

  const Linear& gate_up_;
  std::vector<const Linear*> downs_;
  int top_k_;
  bool renormalize_;
  size_t down_floats_ = 0;  // The largest `prepared_floats()` of any `down`.
};

}  // namespace skipstone
