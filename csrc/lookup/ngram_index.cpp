#include "lookup/ngram_index.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "runtime/require.h"

namespace skipstone {
namespace {

constexpr int kSeparator = -1;
constexpr uint32_t kNoPosition = UINT32_MAX;

}  // namespace

NgramIndex::NgramIndex(uint32_t capacity, uint32_t buckets)
    : capacity_(capacity), buckets_(buckets) {
  require(std::has_single_bit(capacity) && std::has_single_bit(buckets),
          "an index's sizes must be powers of two");
  heads_.assign(kNgramSizes.size() * buckets, kNoPosition);
}

size_t NgramIndex::bucket(std::span<const int> context, size_t chain, uint64_t salt) const {
  uint64_t hash = salt;
  for (int token : context.last(kNgramSizes[chain])) {
    hash = (std::rotl(hash, 29) + static_cast<uint32_t>(token) + 1) * 0x9E3779B97F4A7C15;
  }
  return chain * buckets_ + (hash >> 32 & (buckets_ - 1));
}

void NgramIndex::push(const Entry& added) {
  if (entries_.size() < capacity_) entries_.emplace_back();
  entries_[end_++ & (capacity_ - 1)] = added;
}

void NgramIndex::end_text() { push({0, kSeparator, {kNoPosition, kNoPosition, kNoPosition}}); }

void NgramIndex::append(std::span<const int> text, size_t from, uint64_t salt) {
  for (size_t i = from; i < text.size(); ++i) {
    Entry added{salt, text[i], {kNoPosition, kNoPosition, kNoPosition}};
    for (size_t chain = 0; chain < kNgramSizes.size() && std::cmp_less_equal(kNgramSizes[chain], i);
         ++chain) {
      added.previous[chain] = std::exchange(heads_[bucket(text.first(i), chain, salt)], end_);
    }
    push(added);
  }
}

void NgramIndex::find(std::span<const int> text, uint64_t salt, std::vector<Match>& found) const {
  const int max_length = static_cast<int>(std::min<size_t>(text.size(), kMaxMatch));
  for (size_t chain = 0; chain < kNgramSizes.size() && kNgramSizes[chain] <= max_length; ++chain) {
    // A longer match is also in the next chain, which reaches further back.
    const int too_long = chain + 1 < kNgramSizes.size() ? kNgramSizes[chain + 1] : kMaxMatch + 1;
    uint32_t position = heads_[bucket(text, chain, salt)];
    for (int visit = 0; visit < kMaxVisits && contains(position); ++visit) {
      const Entry& here = entry(position);
      int length = 0;
      while (length < std::min(max_length, too_long) && contains(position - length - 1) &&
             token_at(position - length - 1) == text[text.size() - length - 1]) {
        ++length;
      }
      if (here.salt == salt && length >= kNgramSizes[chain] && length < too_long) {
        found.push_back({position, here.token, length});
      }
      position = here.previous[chain];
    }
  }
}

}  // namespace skipstone
