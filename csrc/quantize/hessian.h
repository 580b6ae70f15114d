// Calibration statistics of a linear layer's inputs: the Hessian X^T X that GPTQ needs, and its
// diagonal (each channel's "power", as in llama.cpp's importance matrix) that smoothing needs.
// Each row is first scaled to an RMS of 1, so that a few huge rows cannot drown the rest.
#pragma once

#include "quantize/pack.h"

namespace skipstone {

// Adds the squares of each scaled row of `x` to `power`, top to bottom.
void add_power(const Matrix& x, double* power);

// Adds x^T x to the lower triangle of `hessian`, which is [depth][depth]; the rest is undefined.
// It is a q8 matmul over the tokens, so each channel has its own scale and errors average out.
void add_hessian(Runtime& runtime, const Matrix& x, float* hessian);

// Collects a linear layer's input rows during calibration. Not thread-safe.
struct Observer {
  Observer(int width, bool record_rows) : width(width), record_rows(record_rows), power(width) {}
  void observe(const float* row);

  const int width;
  const bool record_rows;
  std::vector<double> power;
  std::vector<uint16_t> rows;  // In bfloat16, until the caller takes them.
};

}  // namespace skipstone
