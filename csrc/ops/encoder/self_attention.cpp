#include "ops/encoder/self_attention.h"

#include <algorithm>

#include "runtime/require.h"

namespace skipstone {

SelfAttention::SelfAttention(const SelfAttentionOptions& options) : options_(options) {
  const auto& [heads, dim, scale, key_column, value_column, quantized, radius, bias] = options;
  require(heads > 0 && heads <= 1 << 16 && dim > 0 && dim <= self_attention::kMaxDim,
          "the heads' number or size is out of range");
  require(scale > 0 && key_column >= 0 && value_column >= 0 && radius.value_or(0) >= 0,
          "an attention layer's numbers are out of range");
  const size_t distances = bias.size() / heads;
  require(bias.empty() || (bias.size() % heads == 0 && distances % 2 && distances < kMaxLength),
          "a bias needs an odd number of distances for each head");
  options_.bias = {};
  if (radius >= kMaxLength) options_.radius = {};
  const std::optional<int>& limit = options_.radius;
  if (bias.empty() && !limit) return;

  const int n = static_cast<int>(distances / 2);
  reach_ = limit ? *limit + 1 : n;
  for (int head = 0; head < (bias.empty() ? 1 : heads); ++head) {
    for (int back = -reach_ - kLanes; back <= reach_ + kLanes; ++back) {
      const float added = bias.empty() ? 0 : bias[head * distances + n - clamp(back, -n, n)];
      tables_.push_back(limit && std::abs(back) > *limit ? -kInfinity : added * kLog2E);
    }
  }
}

int64_t SelfAttention::inputs() const {
  return int64_t{std::max(options_.key_column, options_.value_column)} + outputs();
}

void SelfAttention::attend(const Kernels& kernels, const float* qkv, ptrdiff_t stride, int length,
                           int head, int part, int parts, float* out, ptrdiff_t out_stride,
                           float* scratch) const {
  using self_attention::kQueryTile;
  const int tiles = ceil_div(length, kQueryTile), column = head * options_.dim;
  const int first = tiles * part / parts, end = tiles * (part + 1) / parts;
  if (first == end) return;
  const ptrdiff_t table =
      std::ssize(tables_) > table_floats() ? ptrdiff_t{head} * table_floats() : 0;
  kernels.self_attend({.length = length,
                       .dim = options_.dim,
                       .queries = qkv + column,
                       .keys = qkv + options_.key_column + column,
                       .values = qkv + options_.value_column + column,
                       .stride = stride,
                       .out = out + column,
                       .out_stride = out_stride,
                       .first_query = first * kQueryTile,
                       .end_query = min_int(end * kQueryTile, length),
                       .scale = options_.scale * kLog2E,
                       .quantized = options_.quantized,
                       .radius = options_.radius.value_or(length),
                       .bias = tables_.empty() ? nullptr : &tables_[table + reach_ + kLanes],
                       .bias_reach = reach_,
                       .scratch = scratch});
}

}  // namespace skipstone
