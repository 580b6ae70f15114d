#include "quantize/gptq.h"

#include <algorithm>
#include <cmath>

#include "kernels/low_bit.h"
#include "quantize/pack.h"

namespace skipstone {
namespace {

constexpr int kBlock = kTile * kTile;

// Where the weight for `channel` and input `k` lies in a tile of depth 64.
constexpr int strip_index(int channel, int k) {
  return (channel / kLanes * kTile + k) * kLanes + channel % kLanes;
}

// y = x W^T, or y += it, for `rows` rows of 64 floats and the 64 by 64 weights in `strips`.
void multiply(const Kernels& kernels, const float* x, int rows, const float* strips,
              Epilogue epilogue, float* y) {
  const auto bytes = [](const float* p) { return reinterpret_cast<const uint8_t*>(p); };
  const MatmulArgs args{DType::kF32, bytes(strips), nullptr,  nullptr, kTile,
                        bytes(x),    nullptr,       epilogue, y,       kTile};
  for (int first = 0; first < rows; first += kBandRows) {
    kernels.matmul_float(args, 0, first, min_int(kBandRows, rows - first));
  }
}

// Calls `body(above, below)` for each pair of entries that mirror each other across the diagonal.
template <typename Body>
void for_each_mirrored(Runtime& runtime, float* matrix, int depth, const Body& body) {
  runtime.pool.parallel_for(depth / kLanes, [&](int band, int) {
    for (ptrdiff_t j = 0; j < (band + 1) * kLanes; ++j) {
      for (ptrdiff_t i = std::max<ptrdiff_t>(band * kLanes, j + 1); i < (band + 1) * kLanes; ++i) {
        body(matrix[j * depth + i], matrix[i * depth + j]);
      }
    }
  });
}

void transform_rows(Runtime& runtime, const RowTransform& transform, float* matrix) {
  const size_t depth = transform.depth;
  runtime.parallel_for(transform.depth, depth, [&](int r, float* scratch) {
    runtime.kernels.transform_row(transform, matrix + r * depth, scratch, matrix + r * depth);
  });
}

// Overwrites the lower triangle of `a` with its Cholesky factor, and writes that factor's inverse.
void factorize_block(float* a, double min_pivot, float* inverse_strips) {
  std::vector<double> c(kBlock), inverse(kBlock);
  for (int i = 0; i < kTile; ++i) {
    for (int j = 0; j <= i; ++j) {
      double residual = a[i * kTile + j];
      for (int k = 0; k < j; ++k) residual -= c[i * kTile + k] * c[j * kTile + k];
      c[i * kTile + j] =
          j < i ? residual / c[j * kTile + j] : std::sqrt(std::max(min_pivot, residual));
      a[i * kTile + j] = static_cast<float>(c[i * kTile + j]);
    }
    for (int j = 0; j < kTile; ++j) {
      double residual = i == j;
      for (int k = j; k < i; ++k) residual -= c[i * kTile + k] * inverse[k * kTile + j];
      inverse[i * kTile + j] = residual / c[i * kTile + i];
      inverse_strips[strip_index(i, j)] = static_cast<float>(inverse[i * kTile + j]);
    }
  }
}

}  // namespace

void round_to_codes(DType type, float* x, int n) {
  if (type == DType::kQ6) {
    constexpr float kLowest = -low_bit::kQ6Offset, kHighest = low_bit::kQ6Offset - 1;
    for (int i = 0; i < n; ++i) {
      x[i] = (std::min(kHighest, std::max(kLowest, x[i])) + kRoundingShift) - kRoundingShift;
    }
    return;
  }
  constexpr const int8_t* kMagnitudes = low_bit::kQ4Levels + 8;
  for (int i = 0; i < n; ++i) {
    const float magnitude = std::abs(x[i]);
    float level = kMagnitudes[0];
    _Pragma("GCC unroll 7") for (int j = 1; j < 8; ++j) {
      level += magnitude > (kMagnitudes[j - 1] + kMagnitudes[j]) * 0.5f
                   ? kMagnitudes[j] - kMagnitudes[j - 1] + 0.0f
                   : 0.0f;
    }
    x[i] = std::copysign(level, x[i]);
  }
}

Gptq::Gptq(Runtime& runtime, float* hessian, int width, const float* gain, float shrinkage,
           float damping)
    : depth_(round_up(width, kTile)), blocks_(sizeof(float) * depth_ * (depth_ + kTile) / 2) {
  const size_t depth = depth_;
  double trace = 0;
  for (int k = 0; k < width; ++k) {
    trace += static_cast<double>(hessian[k * depth + k]) * gain[k] * gain[k];
    hessian[k * depth + k] *= 1 + shrinkage;
  }
  // For an all-zero Hessian, L is the identity, which gives plain round-to-nearest.
  const float damp = trace > 0 ? static_cast<float>(damping * trace / width) : 1.0f;

  const std::vector<float> rotation = rotation_table(depth_);
  const RowTransform transform{width, depth_, kNoNorm, gain, rotation.data()};
  for_each_mirrored(runtime, hessian, depth_, [](float& above, float& below) { above = below; });
  transform_rows(runtime, transform, hessian);
  for_each_mirrored(runtime, hessian, depth_, [](float& a, float& b) { std::swap(a, b); });
  transform_rows(runtime, transform, hessian);
  for (size_t k = 0; k < depth; ++k) hessian[k * depth + k] += damp;

  runtime.pool.parallel_for(depth_ / kTile, [&](int p, int) {
    for (int i = 0; i < kTile; ++i) {
      for (int q = 0; q <= p; ++q) {
        std::copy_n(hessian + (p * kTile + i) * depth + q * kTile, kTile, block(p, q) + i * kTile);
      }
    }
  });
  factorize(runtime, damp);
}

// Blocked Cholesky, a column of blocks at a time. No exact pivot is below the damping.
void Gptq::factorize(Runtime& runtime, float min_pivot) {
  const int blocks = depth_ / kTile;
  const MappedMemory memory(sizeof(float) * blocks * kBlock);
  const auto strips = [&](int q) { return memory.data<float>() + q * kBlock; };
  std::vector<float> pivots(depth_);
  for (int p = 0; p < blocks; ++p) {
    runtime.pool.parallel_for(p, [&](int q, int) {
      const float* from = block(p, q);
      for (int i = 0; i < kBlock; ++i) strips(q)[strip_index(i / kTile, i % kTile)] = -from[i];
    });
    runtime.pool.parallel_for(blocks - p, [&](int below, int) {
      for (int q = 0; q < p; ++q) {
        multiply(runtime.kernels, block(p + below, q), kTile, strips(q), Epilogue::kAdd,
                 block(p + below, p));
      }
    });
    factorize_block(block(p, p), min_pivot, strips(p));
    for (int k = 0; k < kTile; ++k) pivots[p * kTile + k] = block(p, p)[k * kTile + k];
    runtime.parallel_for(blocks - p - 1, kBlock, [&](int below, float* copy) {
      float* target = block(p + 1 + below, p);
      std::copy_n(target, kBlock, copy);
      multiply(runtime.kernels, copy, kTile, strips(p), Epilogue::kStore, target);
    });
  }
  runtime.parallel_for(blocks, kBlock, [&](int p, float* copy) {
    for (int q = 0; q <= p; ++q) {
      float* target = block(p, q);
      std::copy_n(target, kBlock, copy);
      for (int k = 0; k < kTile; ++k) {
        const float pivot = pivots[q * kTile + k];
        for (int j = 0; j < kTile; ++j) target[k * kTile + j] = copy[j * kTile + k] / pivot;
      }
    }
  });
}

void Gptq::quantize_tile(const Kernels& kernels, DType type, float* tile, float* scratch) const {
  float* targets = scratch;
  std::copy_n(tile, depth_ * kTile, targets);
  alignas(kVectorBytes) float errors[kTile][kTile], strips[kBlock];
  for (int p = depth_ / kTile - 1; p >= 0; --p) {
    for (int k = kTile - 1; k >= 0; --k) {
      const float* coefficients = block(p, p) + k * kTile;
      float *weights = tile + (p * kTile + k) * kTile, *target = targets + (p * kTile + k) * kTile;
      constexpr int kSums = 2 * kLanes;  // As many sums as the oldest CPU has registers for.
      for (int first = 0; first < kTile; first += kSums) {
        float sums[kSums];
        std::copy_n(target + first, kSums, sums);
        for (int j = k + 1; j < kTile; ++j) {
          _Pragma("GCC unroll 32") for (int c = 0; c < kSums; ++c) {
            sums[c] += coefficients[j] * errors[j][first + c];
          }
        }
        std::copy_n(sums, kSums, target + first);
      }
      round_to_codes(type, target, kTile);
      for (int c = 0; c < kTile; ++c) errors[k][c] = weights[c] - target[c];
      std::copy_n(target, kTile, weights);
      for (int c = 0; c < kTile; c += kLanes) {
        std::copy_n(errors[k] + c, kLanes, strips + strip_index(c, k));
      }
    }
    multiply(kernels, block(p, 0), p * kTile, strips, Epilogue::kAdd, targets);
  }
}

}  // namespace skipstone
