// Storing keys and values, and attending to them, against softmax attention in double.
#include <algorithm>
#include <cmath>

#include "tests/harness.h"

namespace skipstone::test {
namespace {

double dot(const Floats& a, const Floats& b) {
  double sum = 0;
  for (size_t i = 0; i < a.size(); ++i) sum += static_cast<double>(a[i]) * b[i];
  return sum;
}

std::vector<Floats> random_heads(int count, int dim, double spread = 1) {
  std::vector<Floats> heads;
  for (int i = 0; i < count; ++i) heads.push_back(random_floats(dim, spread));
  return heads;
}

// One head's keys and values. Its pages begin full of `stale` bytes, as if they had been used.
class Sequence {
 public:
  Sequence(const Kernels& kernels, std::vector<Floats> keys, std::vector<Floats> values,
           uint8_t stale = 0xFF)
      : kernels_(kernels), dim_(keys[0].size()), keys_(keys), values_(values) {
    pages_.assign(ceil_div(keys.size(), kv::kPageTokens),
                  Array<uint8_t>(kv::Shape{dim_}.head_page_bytes() + kv::kOverreadBytes, stale));
    // Backwards, so that a store that spills into the next slot shows.
    for (int t = keys.size() - 1; t >= 0; --t) {
      kernels.store_kv(keys[t].data(), values[t].data(), {dim_}, t % kv::kPageTokens,
                       pages_[t / kv::kPageTokens].data());
    }
  }

  float softcap = 0;

  // Each query's output, over its first `seen` positions. All must end in the same block.
  Floats attend(const std::vector<Floats>& queries, const std::vector<int>& seen) const {
    const int rows = queries.size(), partial = kv::partial_floats(dim_);
    Array<int16_t> codes(rows * dim_);
    Floats scales, totals(rows * partial), later(rows * partial), out;
    for (int r = 0; r < rows; ++r) {
      const float scale = kernels_.quantize_query(queries[r].data(), {dim_}, &codes[r * dim_]);
      scales.push_back(scale * static_cast<float>(M_LOG2E / std::sqrt(dim_)));
    }
    for (int start = 0; start < seen[0]; start += kv::kBlockTokens) {
      std::vector<int> lengths;
      for (int n : seen) lengths.push_back(std::min(n - start, kv::kBlockTokens));
      std::vector<const uint8_t*> head_pages;
      for (size_t i = 0; i < 2 * kv::kBlockPages; ++i) {
        head_pages.push_back(
            pages_[std::min(start / kv::kPageTokens + i, pages_.size() - 1)].data());
      }
      kernels_.attend_block({.shape = {dim_},
                             .rows = rows,
                             .queries = codes.data(),
                             .query_scales = scales.data(),
                             .lengths = lengths.data(),
                             .head_pages = head_pages.data(),
                             .partials = start ? later.data() : totals.data(),
                             .softcap = softcap * kLog2E});
      if (start) kernels_.merge_partials(later.data(), rows, dim_, totals.data());
    }
    for (int r = 0; r < rows; ++r) {
      const float* row = &totals[r * partial];
      for (int i = 0; i < dim_; ++i) out.push_back(row[i] / row[dim_ + 1]);
    }
    return out;
  }

  // The default `tolerance` is the worst-case error of rounding to int16.
  void check_attention(const std::vector<Floats>& queries, const std::vector<int>& seen,
                       double tolerance = 0) const {
    const Floats out = attend(queries, seen);
    same_on_every_isa(out);
    for (size_t r = 0; r < queries.size(); ++r) {
      const Floats& q = queries[r];
      std::vector<double> weights, expected(dim_);
      double score_error = 0, total = 0, size = 0;
      for (int t = 0; t < seen[r]; ++t) {
        const double score = dot(q, keys_[t]) / std::sqrt(dim_);
        weights.push_back(softcap ? softcap * std::tanh(score / softcap) : score);
        score_error =
            std::max(score_error, std::sqrt(dot(q, q) * dot(keys_[t], keys_[t])) / kv::kFullScale);
      }
      const double top = *std::max_element(weights.begin(), weights.end());
      for (double& weight : weights) total += weight = std::exp(weight - top);
      for (int t = 0; t < seen[r]; ++t) {
        size += weights[t] / total * max_abs(values_[t]);
        for (int i = 0; i < dim_; ++i) expected[i] += weights[t] / total * values_[t][i];
      }
      const double rounding = (std::min(seen[r], kv::kBlockTokens) + 2) * 0.5 / kv::kFullScale;
      const double share = tolerance ? tolerance : std::expm1(2 * score_error) + rounding;
      for (int i = 0; i < dim_; ++i)
        CHECK_NEAR(out[r * dim_ + i], expected[i], share * size + 1e-11);
    }
  }

 private:
  const Kernels& kernels_;
  int dim_;
  std::vector<Floats> keys_, values_;
  std::vector<Array<uint8_t>> pages_;
};

// Ascending lengths up to `length`, within its block.
std::vector<int> ragged_lengths(int rows, int length) {
  std::vector<int> seen{length};
  const int in_block = (length - 1) % kv::kBlockTokens + 1;
  while (std::ssize(seen) < rows) seen.push_back(length - random_below(std::min(in_block, 40)));
  std::sort(seen.begin(), seen.end());
  return seen;
}

KERNEL_TEST(quantize_query_gives_the_nearest_codes_at_the_full_scale_norm) {
  for (int dim : {16, 48, 64, kv::kMaxHeadDim}) {
    std::vector<Floats> heads{Floats(dim, -3), Floats(dim), Floats(dim)};
    heads[1].back() = -7;
    for (double spread : {1e-30, 1e-6, 1.0, 1e15}) heads.push_back(random_floats(dim, spread));
    for (const Floats& x : heads) {
      describe("dim %d, length %g", dim, std::sqrt(dot(x, x)));
      Array<int16_t> codes(dim);
      const float scale = kernels.quantize_query(x.data(), {dim}, codes.data());
      same_on_every_isa(codes);
      same_on_every_isa(scale);
      CHECK(std::isnormal(scale));
      if (dot(x, x) > 1e-14) CHECK_NEAR(std::sqrt(dot(x, x)) / scale, kv::kFullScale, 0.1);
      for (int i = 0; i < dim; ++i) CHECK_NEAR(codes[i], static_cast<double>(x[i]) / scale, 0.51);
    }
  }
}

KERNEL_TEST(attention_matches_softmax_in_double) {
  int rows = 0;
  for (int dim : {16, 32, 48, 64, 80, 128, kv::kMaxHeadDim}) {
    for (int length : {1, 2, 15, 16, 17, 32, 33, 49, 65, 255, 256, 257, 300, 513, 790}) {
      if (dim > 64 && length > 300) continue;
      rows = rows % 14 + 1;
      describe("dim %d, %d rows, length %d", dim, rows, length);
      // Braces fix the order of the draws, which as arguments differs between x86 and Arm.
      const Sequence sequence{kernels, random_heads(length, dim), random_heads(length, dim)};
      const auto queries = random_heads(rows, dim, 2);
      sequence.check_attention(queries, ragged_lengths(rows, length));
    }
  }
}

KERNEL_TEST(attention_caps_its_scores_before_the_softmax) {
  for (int length : {1, 17, 300}) {
    for (float softcap : {1.5f, 50.0f}) {
      describe("length %d, cap %g", length, softcap);
      Sequence sequence{kernels, random_heads(length, 48), random_heads(length, 48)};
      sequence.softcap = softcap;
      const auto queries = random_heads(7, 48, softcap);
      sequence.check_attention(queries, ragged_lengths(7, length));
    }
  }
}

KERNEL_TEST(a_row_depends_neither_on_its_neighbours_nor_on_later_positions) {
  for (int length : {7, 40, 256, 290}) {
    describe("length %d", length);
    constexpr int kDim = 48, kRows = 13;
    const auto keys = random_heads(length, kDim), values = random_heads(length, kDim);
    const auto queries = random_heads(kRows, kDim, 2);
    const std::vector<int> seen = ragged_lengths(kRows, length);
    const Floats together = Sequence(kernels, keys, values).attend(queries, seen);
    for (int r = 0; r < kRows; ++r) {
      // As floats, these bytes are zero, huge, and NaN.
      const uint8_t stale = r % 3 == 0 ? 0x00 : r % 3 == 1 ? 0x7F : 0xFF;
      const Sequence past(kernels, {keys.begin(), keys.begin() + seen[r]},
                          {values.begin(), values.begin() + seen[r]}, stale);
      const Floats alone = past.attend({queries[r]}, {seen[r]});
      CHECK(std::equal(alone.begin(), alone.end(), &together[r * kDim]));
    }
  }
}

// A score is largest where a key is parallel to the query, and a sum where all values are at their
// full scale with one sign.
KERNEL_TEST(attention_does_not_overflow_on_parallel_keys_and_equal_values) {
  for (int dim : {16, 64, kv::kMaxHeadDim}) {
    Floats spike(dim), pair(dim);
    spike[0] = pair[0] = pair[1] = 10;
    for (const Floats& query : {Floats(dim, 1), spike, pair, random_floats(dim)}) {
      for (int parallel : {1, 3, 255, 256}) {
        describe("dim %d, %d parallel keys", dim, parallel);
        Floats opposite = query;
        for (float& value : opposite) value = -value;
        std::vector<Floats> keys(256, opposite), values(256, Floats(dim, -5));
        std::fill_n(keys.begin(), parallel, query);
        std::fill_n(values.begin(), parallel, Floats(dim, 5));
        Sequence(kernels, keys, values).check_attention({query, opposite}, {256, 256}, 0.005);
      }
    }
  }
}

KERNEL_TEST(attention_takes_heads_of_any_magnitude) {
  constexpr int kDim = 64, kLength = 600;
  for (double spread : {0.0, 1e-30, 1e-6, 1e6}) {
    describe("spread %g", spread);
    Sequence{kernels, random_heads(kLength, kDim), random_heads(kLength, kDim, spread)}
        .check_attention(random_heads(2, kDim), {kLength, kLength});
    Sequence{kernels, random_heads(kLength, kDim, spread), random_heads(kLength, kDim)}
        .check_attention(random_heads(2, kDim, spread > 1 ? 1 / spread : spread),
                         {kLength, kLength});
  }
  // One key outscores the rest by thousands, in each block in turn.
  for (int position : {0, 300, kLength - 1}) {
    describe("the winner at %d", position);
    auto keys = random_heads(kLength, kDim);
    keys[position] = random_floats(kDim, 30);
    Sequence(kernels, keys, random_heads(kLength, kDim))
        .check_attention({keys[position]}, {kLength}, 1e-4);
  }
}

}  // namespace
}  // namespace skipstone::test
