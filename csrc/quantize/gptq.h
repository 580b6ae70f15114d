// GPTQ (Frantar et al., 2022), in the form of LDLQ (Chee et al., 2023).
//
// With H = X^T X the Hessian of a layer's inputs, a row of rounding errors e costs e H e^T. Write H
// = L D L^T, with ones on L's diagonal. The cost is then the sum over k of
//   D[k] * (e[k] + the sum over j > k of e[j] L[j][k])^2.
// So weights are rounded from last to first, each towards the value that cancels that inner sum.
//
// Order: every sum runs over blocks of 64 from a fixed end, and threads split only outputs.
#pragma once

#include "runtime/runtime.h"

namespace skipstone {

class Gptq {
 public:
  // Overwrites `hessian`, from `add_hessian`, with its form in the weights' basis: each of its
  // `width` channels times its `gain`, then rotated. A sample underestimates most directions'
  // variance, so the diagonal grows by `shrinkage` times itself and `damping` times its mean.
  Gptq(Runtime& runtime, float* hessian, int width, const float* gain, float shrinkage,
       float damping);

  int depth() const { return depth_; }

  // Rounds a tile of 64 weight rows, given as [depth][64] in units of their scales, to codes of
  // `type`, in place. Needs as many floats of `scratch`.
  void quantize_tile(const Kernels& kernels, DType type, float* tile, float* scratch) const;

 private:
  // The 64 by 64 block in row p and column q of the lower triangle.
  float* block(int p, int q) const {
    return blocks_.data<float>() + (static_cast<size_t>(p) * (p + 1) / 2 + q) * kTile * kTile;
  }
  void factorize(Runtime& runtime, float min_pivot);

  int depth_;
  MappedMemory blocks_;  // The blocks of L, each transposed.
};

// Rounds each of `n` weights, in units of its scale, to the nearest code of q4 or q6.
void round_to_codes(DType type, float* x, int n);

}  // namespace skipstone
