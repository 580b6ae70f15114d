// N-gram (prompt lookup) drafting: proposes the tokens that followed a reply's last tokens before,
// in its own text or in earlier replies. Drafts change no output, so bits may vary by machine.
#pragma once

#include <array>
#include <vector>

#include "lookup/ngram_index.h"

namespace skipstone {

// Features of a candidate token. Its score is their weighted sum, and a softmax over all candidates
// and "none of them" gives the probabilities. speculate/lookup.py lists weights in this order.
enum Feature {
  kBias,
  kOwn,          // 1 if it followed a match in this request's prompt or output.
  kOwnLength,    // The log of the longest such match's length.
  kOwnCount,     // The log of the number of such matches.
  kOwnShare,     // Their share of all candidates' matches, weighted by length squared.
  kOwnAccuracy,  // A moving average of how often this request's best candidate was right.
  kHistory,      // The same five, for earlier replies.
  kHistoryLength,
  kHistoryCount,
  kHistoryShare,
  kHistoryAccuracy,
  kInReply,     // 1 if a match is in the output rather than in the prompt.
  kAtCursor,    // 1 if it is next in the passage being copied, allowing for substitutions.
  kNearCursor,  // 1 if a match is near that cursor, as after an insertion or deletion.
  kCopying,     // Either of those two, times the log of the length copied.
  kFeatureCount
};
using Features = std::array<float, kFeatureCount>;

// Shared by all requests: finished replies, and the features' weights, which are learned online.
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

  // `history` must outlive this. Only earlier replies with the same cache `salt` are visible.
  LookupDrafter(LookupHistory& history, uint64_t salt, std::vector<int> prompt);

  // Appends accepted tokens to the reply, and takes a gradient step on the weights for each.
  void extend(const std::vector<int>& tokens);
  // Up to `limit` tokens to follow the reply and then `tail`, while their joint probability is at
  // least `min_prob`. The first token must have its bit set in `mask`, unless `mask` is empty.
  Draft propose(const std::vector<int>& tail, int limit, float min_prob,
                std::span<const uint32_t> mask);
  void add_to_history();

 private:
  struct Candidate {
    int token;
    Features features = {};
    float prob = 0;
    uint32_t position = 0;  // Of its best match in the reply's own text.
    int length = 0;
  };

  // Tracks the earlier passage that the reply is copying, as when it edits a text.
  struct CopyState {
    uint32_t cursor = 0;  // The passage's next position.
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
