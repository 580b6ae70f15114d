#include "ops/encoder/schedule.h"

#include <algorithm>
#include <cstdint>
#include <numeric>

namespace skipstone::encoder {
namespace {

using Sequences = Schedule::Sequences;

// A pass reads all weights, which fewer rows would not repay. More would fall out of the cache.
constexpr int kMinSoloRows = 48, kSoloRows = 192;
// A longer sequence leaves a core's cache anyway, so threads do better to share a layer's weights.
constexpr int kMaxSoloLength = 512;
constexpr int kMinSharedRows = 1024;
// About what the barriers of shared passes cost, and their rows' moves between cores.
constexpr double kMaxIdleShare = 0.1;

int64_t count_rows(std::span<const int> lengths, std::span<const int> sequences) {
  int64_t rows = 0;
  for (int s : sequences) rows += lengths[s];
  return rows;
}

// Groups consecutive sequences. `limit` gives a group's most rows, from how many rows are left.
std::vector<Sequences> group(std::span<const int> lengths, std::span<const int> sequences,
                             const auto& limit) {
  std::vector<Sequences> groups;
  int64_t left = count_rows(lengths, sequences), room = 0;
  for (int s : sequences) {
    if (lengths[s] > room) {
      groups.emplace_back();
      room = limit(left);
    }
    groups.back().push_back(s);
    room -= lengths[s], left -= lengths[s];
  }
  return groups;
}

// Whether threads that each take the next pass when they are free would finish close together.
bool is_balanced(std::span<const int> lengths, const std::vector<Sequences>& passes, int threads) {
  std::vector<int64_t> rows(threads);
  for (const Sequences& pass : passes)
    *std::min_element(rows.begin(), rows.end()) += count_rows(lengths, pass);
  const double mean = std::accumulate(rows.begin(), rows.end(), 0.0) / threads;
  return mean >= (1 - kMaxIdleShare) * *std::max_element(rows.begin(), rows.end());
}

}  // namespace

Schedule divide_into_passes(std::span<const int> lengths, int threads, bool in_order) {
  Sequences order(lengths.size());
  std::iota(order.begin(), order.end(), 0);
  Schedule passes;
  std::span<const int> rest = order;
  if (!in_order) {
    // The longest go first, and passes shrink towards the end, so that the last ones fill gaps.
    std::stable_sort(order.begin(), order.end(),
                     [&](int a, int b) { return lengths[a] > lengths[b]; });
    const auto longs =
        std::count_if(lengths.begin(), lengths.end(), [](int n) { return n > kMaxSoloLength; });
    passes.solo = group(lengths, rest.subspan(longs), [&](int64_t left) {
      if (threads == 1) return int64_t{kSoloRows};
      return std::clamp<int64_t>(left / (2 * threads), kMinSoloRows, kSoloRows);
    });
    if (is_balanced(lengths, passes.solo, threads))
      rest = rest.first(longs);
    else
      passes.solo.clear();
  }
  // Passes of about equal size, so that the last is not too small to share.
  const int64_t most = std::max(kMinSharedRows, threads * kSoloRows);
  passes.shared =
      group(lengths, rest, [&](int64_t left) { return left / std::max<int64_t>(left / most, 1); });
  return passes;
}

}  // namespace skipstone::encoder
