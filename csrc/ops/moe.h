// A mixture of experts: each row adds to itself the weighted outputs of the few gated MLPs that
// its router scored highest.
//
// Order: ties between scores go to the lower id, and a row's experts are summed in id order. Each
// product is a `Linear`'s, so which other rows chose an expert changes no bit.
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

  // `gate_up` holds all the experts, each in the same number of whole tiles, so that a row is
  // normed, rotated and rounded once for all. With `renormalize`, the softmax that weighs the
  // experts runs over the chosen ones alone. The layers must outlive this.
  Moe(const Linear& gate_up, std::vector<const Linear*> downs, int top_k, bool renormalize);

  int num_experts() const { return static_cast<int>(downs_.size()); }
  const Linear& gate_up() const { return gate_up_; }
  const Linear& down(int expert) const { return *downs_[expert]; }

  // y += the mixture of x, by the router's `scores`. `y` may be `x`.
  void apply(Runtime& runtime, const Buffer& x, const Buffer& scores, int rows, const Buffer& y,
             const Observers& observers = {}) const;

 private:
  // One of a row's experts. Slots number the choices by expert, and then by row.
  struct Assignment {
    int expert, slot;
    float weight;
  };
  // Consecutive slots of one expert, which pass by a tile of its weights together.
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
  size_t down_floats_ = 0;  // The most that any `down` prepares for a row.
};

}  // namespace skipstone
