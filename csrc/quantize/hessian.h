// How the channels of a product's input vary together, which error-compensated rounding needs.
#pragma once

#include "quantize/pack.h"

namespace skipstone {

// Scales each row of `x` to an RMS of 1, as `add_power` does, and adds x^T x to the lower triangle
// of `hessian`, which is [depth][depth]. The rest of it is left meaningless.
//
// It is a q8 product whose sums run over the tokens. Each channel so has a scale of its own, and
// the rounding errors of many tokens average out.
void add_hessian(Runtime& runtime, const Matrix& x, float* hessian);

}  // namespace skipstone
