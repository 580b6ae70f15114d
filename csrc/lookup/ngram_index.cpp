#include "lookup/ngram_index.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "runtime/require.h"

namespace skipstone {
namespace {

constexpr int kSeparator = -1;
constexpr uint32_t kNowhere = UINT32_MAX;

}  // namespace

Corpus::Corpus(uint32_t capacity, uint32_t buckets) : capacity_(capacity), buckets_(buckets) {
  require(std::has_single_bit(capacity) && std::has_single_bit(buckets),
          "a corpus's sizes must be powers of two");
  latest_.assign(kOrders.size() * buckets, kNowhere);
}

size_t Corpus::bucket(std::span<const int> past, size_t chain, uint64_t owner) const {
  uint64_t hash = owner;
  for (int token : past.last(kOrders[chain])) {
    hash = (std::rotl(hash, 29) + static_cast<uint32_t>(token) + 1) * 0x9E3779B97F4A7C15;
  }
  return chain * buckets_ + (hash >> 32 & (buckets_ - 1));
}

void Corpus::push(const Entry& added) {
  if (entries_.size() < capacity_) entries_.emplace_back();
  entries_[end_++ & (capacity_ - 1)] = added;
}

void Corpus::separate() { push({0, kSeparator, {kNowhere, kNowhere, kNowhere}}); }

void Corpus::append(std::span<const int> text, size_t from, uint64_t owner) {
  for (size_t i = from; i < text.size(); ++i) {
    Entry added{owner, text[i], {kNowhere, kNowhere, kNowhere}};
    for (size_t chain = 0; chain < kOrders.size() && std::cmp_less_equal(kOrders[chain], i);
         ++chain) {
      added.earlier[chain] = std::exchange(latest_[bucket(text.first(i), chain, owner)], end_);
    }
    push(added);
  }
}

void Corpus::find(std::span<const int> text, uint64_t owner, std::vector<Match>& found) const {
  const int most = static_cast<int>(std::min<size_t>(text.size(), kLongestMatch));
  for (size_t chain = 0; chain < kOrders.size() && kOrders[chain] <= most; ++chain) {
    // A longer match is also in the next chain, which reaches further back.
    const int too_long = chain + 1 < kOrders.size() ? kOrders[chain + 1] : kLongestMatch + 1;
    uint32_t place = latest_[bucket(text, chain, owner)];
    for (int visit = 0; visit < kVisits && holds(place); ++visit) {
      const Entry& here = entry(place);
      int length = 0;
      while (length < std::min(most, too_long) && holds(place - length - 1) &&
             token_at(place - length - 1) == text[text.size() - length - 1]) {
        ++length;
      }
      if (here.owner == owner && length >= kOrders[chain] && length < too_long) {
        found.push_back({place, here.token, length});
      }
      place = here.earlier[chain];
    }
  }
}

}  // namespace skipstone
