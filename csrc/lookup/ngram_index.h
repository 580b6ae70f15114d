// The latest tokens of some texts, indexed by the tokens before each of them.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

namespace skipstone {

// A ring of tokens with hash chains through it, as in an LZ77 compressor. Every link is checked
// against the tokens themselves, so a collision or an overwritten entry only wastes a visit.
class Corpus {
 public:
  static constexpr int kLongestMatch = 32;

  // A place whose past ends like the text that was looked up.
  struct Match {
    uint32_t place;
    int token;   // What came next there.
    int length;  // How many tokens before it are the same.
  };

  // Both are powers of two. Memory grows with the tokens held, up to `capacity` of them.
  Corpus(uint32_t capacity, uint32_t buckets);

  // Adds the tokens of `text` from `from` on. Only look-ups with the same `owner` find them.
  void append(std::span<const int> text, size_t from, uint64_t owner);
  // Ends a text, so that no match runs from it into the next.
  void separate();
  // Adds the most recent matches of each length to `found`.
  void find(std::span<const int> text, uint64_t owner, std::vector<Match>& found) const;

  bool holds(uint32_t place) const { return end_ - place - 1 < entries_.size(); }
  int token_at(uint32_t place) const { return entry(place).token; }

 private:
  static constexpr std::array<int, 3> kOrders = {1, 2, 4};
  static constexpr int kVisits = 16;  // For each chain.

  struct Entry {
    uint64_t owner;
    int token;
    std::array<uint32_t, kOrders.size()> earlier;  // The last place in each of its buckets.
  };

  const Entry& entry(uint32_t place) const { return entries_[place & (capacity_ - 1)]; }
  size_t bucket(std::span<const int> past, size_t chain, uint64_t owner) const;
  void push(const Entry& added);

  uint32_t capacity_, buckets_;
  uint32_t end_ = 0;  // Places count up from 0, and may wrap around.
  std::vector<Entry> entries_;
  std::vector<uint32_t> latest_;  // [chains][buckets]
};

}  // namespace skipstone
