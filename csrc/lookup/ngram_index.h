// An n-gram index over the most recent tokens of some texts.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

namespace skipstone {

// A ring of tokens with hash chains through it, as in an LZ77 compressor. Every link is checked
// against the tokens themselves, so a collision or an overwritten entry only wastes a visit.
class NgramIndex {
 public:
  static constexpr int kMaxMatch = 32;

  // A position whose preceding tokens match the end of the query.
  struct Match {
    uint32_t position;
    int token;   // The token at that position.
    int length;  // How many preceding tokens match.
  };

  // Both must be powers of two. Memory grows with the tokens held, up to `capacity` of them.
  NgramIndex(uint32_t capacity, uint32_t buckets);

  // Adds the tokens of `text` from `from` on. Only look-ups with the same `salt` find them.
  void append(std::span<const int> text, size_t from, uint64_t salt);
  // Ends a text, so that no match runs from it into the next.
  void end_text();
  // Adds the most recent matches of each length to `found`.
  void find(std::span<const int> text, uint64_t salt, std::vector<Match>& found) const;

  bool contains(uint32_t position) const { return end_ - position - 1 < entries_.size(); }
  int token_at(uint32_t position) const { return entry(position).token; }

 private:
  static constexpr std::array<int, 3> kNgramSizes = {1, 2, 4};
  static constexpr int kMaxVisits = 16;  // For each chain.

  struct Entry {
    uint64_t salt;
    int token;
    std::array<uint32_t, kNgramSizes.size()> previous;  // The next link in each of its chains.
  };

  const Entry& entry(uint32_t position) const { return entries_[position & (capacity_ - 1)]; }
  size_t bucket(std::span<const int> context, size_t chain, uint64_t salt) const;
  void push(const Entry& added);

  uint32_t capacity_, buckets_;
  uint32_t end_ = 0;  // Positions count up from 0, and may wrap around.
  std::vector<Entry> entries_;
  std::vector<uint32_t> heads_;  // [chains][buckets]
};

}  // namespace skipstone
