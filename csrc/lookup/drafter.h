// Guesses a reply's next tokens from where its last ones occurred before: in its own text, or in
// earlier replies. Guesses change no answer, so nothing here need be exact across machines.
#pragma once

#include <array>
#include <vector>

#include "lookup/ngram_index.h"

namespace skipstone {

// What speaks for a token. Its score is the weighted sum, and a softmax over all the candidates
// and "none of them" turns the scores into probabilities.
enum Feature {
  kBias,
  kOwn,          // It followed a match in the reply's own text, prompt included...
  kOwnLength,    // ...the longest of which has this logarithm...
  kOwnCount,     // ...as their number has this one...
  kOwnShare,     // ...and they are this share of all such matches, weighted by length.
  kOwnAccuracy,  // How often this reply's guesses have been right of late.
  kHistory,      // The same five, for earlier replies.
  kHistoryLength,
  kHistoryCount,
  kHistoryShare,
  kHistoryAccuracy,
  kInReply,     // It followed a match in the reply rather than in the prompt.
  kAtCursor,    // It comes next in the passage being copied, if the last tokens replaced as many.
  kNearCursor,  // It followed a match close to that place, so the edit added or dropped tokens.
  kCopying,     // It is either of those, times the logarithm of how much has been copied.
  kFeatureCount
};
using Features = std::array<float, kFeatureCount>;

// What all replies share: the finished ones, and the weights, which every token corrects a little.
struct LookupHistory {
  LookupHistory(uint32_t capacity, const Features& weights, float learning_rate);

  NgramIndex replies;
  Features weights;
  float learning_rate;
};

class LookupDrafter {
 public:
  // Tokens, and the probability that each is accepted if those before it are.
  using Draft = std::pair<std::vector<int>, std::vector<float>>;

  // `history` must outlive it. It reads only replies that were published with the same `salt`.
  LookupDrafter(LookupHistory& history, uint64_t salt, std::vector<int> prompt);

  // Adds tokens to the reply, and learns from how well they would have been guessed.
  void extend(const std::vector<int>& tokens);
  // Up to `limit` tokens to follow the reply and then `tail`, for as long as the chance that all
  // are right is at least `min_prob`. The first is one whose bit is set in `mask`, unless it is
  // empty.
  Draft propose(const std::vector<int>& tail, int limit, float min_prob,
                std::span<const uint32_t> mask);
  // Adds the reply to the history.
  void add_to_history();

 private:
  struct Candidate {
    int token;
    Features features = {};
    float prob = 0;
    uint32_t position = 0;  // Of its best match in the reply's own text.
    int length = 0;
  };

  // How the reply has been going.
  struct CopyState {
    uint32_t cursor = 0;  // The next place of the passage being copied.
    int copied = 0;       // Tokens taken from that passage. 0 if there is none.
    int missed = 0;       // Tokens since the last of them.
    float accuracy = 0.3f;
  };

  Candidate& candidate(int token);
  void add_matches(const NgramIndex& index, Feature first, const CopyState& state);
  // Fills `candidates_` for the token after `text_`.
  void predict(const CopyState& state);
  const Candidate* likeliest(std::span<const uint32_t> mask = {}) const;
  void update_weights(int token);
  // Appends to `text_` the token that came after the last `predict`.
  void advance(int token, CopyState& state);

  LookupHistory& history_;
  uint64_t salt_;
  std::vector<int> text_;
  size_t prompt_length_;
  NgramIndex own_;
  CopyState state_;
  std::vector<NgramIndex::Match> matches_;
  std::vector<Candidate> candidates_;
};

}  // namespace skipstone
