// The whole attention op: rotary positions, grouped heads, scattered pages, windows and threads.
#include <algorithm>
#include <cmath>

#include "ops/attention.h"
#include "tests/harness.h"

namespace skipstone::test {
namespace {

constexpr int kHeads = 2, kGroup = 2, kDim = 20, kLength = 560;
constexpr int kKeys = kHeads * kGroup * kDim, kValues = kKeys + kHeads * kDim;
constexpr int kWidth = kValues + kHeads * kDim;
constexpr float kScale = 0.4f, kRopeFactor = 1.1f;
const std::vector<float> kFrequencies{1.0f, 0.3f, 0.05f, 0.002f};  // RoPE skips the other dims.

std::vector<double> with_rope(const Floats& qkv, int position, int column) {
  const float* head = &qkv[position * kWidth + column];
  std::vector<double> out(head, head + kDim);
  for (size_t i = 0, n = kFrequencies.size(); i < n; ++i) {
    const double angle = position * kFrequencies[i];
    out[i] = kRopeFactor * (head[i] * std::cos(angle) - head[i + n] * std::sin(angle));
    out[i + n] = kRopeFactor * (head[i + n] * std::cos(angle) + head[i] * std::sin(angle));
  }
  return out;
}

void check_row(const Floats& qkv, const Floats& out, int position, int window, int first,
               double tolerance) {
  for (int head = 0; head < kHeads * kGroup; ++head) {
    const std::vector<double> query = with_rope(qkv, position, head * kDim);
    std::vector<double> sums(kDim);
    double total = 0;
    for (int t = 0; t <= position; ++t) {
      if (t < position && (t < first || (window && position - t >= window))) continue;
      const std::vector<double> key = with_rope(qkv, t, kKeys + head / kGroup * kDim);
      double score = 0;
      for (int i = 0; i < kDim; ++i) score += query[i] * key[i];
      const double weight = std::exp(score * kScale);
      total += weight;
      for (int i = 0; i < kDim; ++i) {
        sums[i] += weight * qkv[t * kWidth + kValues + head / kGroup * kDim + i];
      }
    }
    for (int i = 0; i < kDim; ++i) {
      CHECK_NEAR(out[position * kKeys + head * kDim + i], sums[i] / total, tolerance);
    }
  }
}

// Runs one sequence from position `from`, in passes of `chunk` rows, on pages in reverse order.
// They begin full of `stale` bytes.
Floats attend(const Kernels& kernels, const Attention& attention, const Floats& qkv, int chunk,
              int threads, int code_bytes, int from = 0, uint8_t stale = 0) {
  Runtime runtime(kernels, threads);
  KVCache cache(ceil_div(kLength, kv::kPageTokens), 2, kHeads, kDim, code_bytes);
  std::fill_n(cache.head_page(0, 0, 0),
              cache.pages * KVCache::page_bytes(2, kHeads, kDim, code_bytes), stale);
  std::vector<int> pages;
  for (int page = cache.pages - 1; page >= 0; --page) pages.push_back(page);
  Rope rope(kFrequencies, kRopeFactor);
  const Buffer in = make_buffer(chunk, kWidth), out = make_buffer(chunk, kKeys);
  Floats result;
  for (int start = from; start < kLength; start += chunk) {
    const int rows = std::min(chunk, kLength - start);
    const Batch batch{.tokens = std::vector<int>(rows),
                      .spans = {{.start = start, .length = rows, .outputs = rows, .pages = pages}}};
    std::copy_n(&qkv[start * kWidth], rows * kWidth, in.row(0));
    rope.prepare(batch);
    attention.store_kv(runtime, batch, rope, in, cache);
    attention.attend(runtime, batch, rope, in, cache, out);
    result.insert(result.end(), out.row(0), out.row(rows));
  }
  return result;
}

void check_windows(const Kernels& kernels, int code_bytes, double tolerance) {
  const Floats qkv = random_floats(kLength * kWidth);
  const std::pair<int, int> cases[] = {{0, 0},   {1, 0}, {20, 0}, {256, 0},
                                       {300, 1}, {0, 1}, {0, 270}};
  for (const auto& [window, first] : cases) {
    describe("window %d, first %d", window, first);
    const Attention attention{.layer = 1,
                              .query_heads = kHeads * kGroup,
                              .scale = kScale,
                              .key_column = kKeys,
                              .value_column = kValues,
                              .window = window,
                              .first_position = first};
    const Floats out = attend(kernels, attention, qkv, kLength, 1, code_bytes);
    same_on_every_isa(out);
    for (int position : {0, 1, 2, 19, 20, 255, 256, 269, 270, 271, 274, 275, 300, 511, 554, 555}) {
      check_row(qkv, out, position, window, first, tolerance);
    }
    CHECK(attend(kernels, attention, qkv, 1, 1, code_bytes) == out);
    CHECK(attend(kernels, attention, qkv, 45, 3, code_bytes) == out);
  }
}

KERNEL_TEST(paged_attention_is_right_however_the_work_is_split) { check_windows(kernels, 2, 2e-3); }

KERNEL_TEST(paged_attention_on_int8_is_right_however_the_work_is_split) {
  check_windows(kernels, 1, 4e-2);
}

KERNEL_TEST(stale_bytes_before_the_first_position_change_nothing) {
  const Floats qkv = random_floats(kLength * kWidth);
  const Attention attention{.query_heads = kHeads * kGroup,
                            .scale = kScale,
                            .key_column = kKeys,
                            .value_column = kValues,
                            .first_position = 1};
  for (int code_bytes : {2, 1}) {
    const Floats clean = attend(kernels, attention, qkv, 45, 1, code_bytes, 1);
    for (uint8_t stale : {0x7E, 0xFF}) {  // As floats, a huge number and NaN.
      describe("codes of %d bytes, stale bytes %x", code_bytes, stale);
      CHECK(attend(kernels, attention, qkv, 45, 1, code_bytes, 1, stale) == clean);
    }
  }
}

}  // namespace
}  // namespace skipstone::test
