#include "lookup/drafter.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

namespace skipstone {
namespace {

constexpr uint32_t kOwnCapacity = 1 << 24;     // More than any context, so the ring never wraps.
constexpr size_t kPromptContext = 8;           // Prompt tokens stored with a finished reply.
constexpr int kMaxBehind = 6, kMaxAhead = 12;  // How far from the cursor a copy may resume.
constexpr int kMaxMisses = 8;                  // Misses after which a copy has ended.
constexpr float kAccuracyRate = 0.1f;

uint32_t buckets_for(size_t tokens) {
  return std::bit_ceil(static_cast<uint32_t>(std::clamp<size_t>(tokens, 2048, 1 << 17)));
}

// Xcode 14's standard library has no std::ranges::find.
auto find_token(auto& candidates, int token) {
  return std::find_if(candidates.begin(), candidates.end(),
                      [token](const auto& c) { return c.token == token; });
}

}  // namespace

LookupHistory::LookupHistory(uint32_t capacity, const Features& weights, float learning_rate)
    : replies(capacity, buckets_for(capacity)), weights(weights), learning_rate(learning_rate) {}

LookupDrafter::LookupDrafter(LookupHistory& history, uint64_t salt, std::vector<int> prompt)
    : history_(history),
      salt_(salt),
      text_(std::move(prompt)),
      prompt_length_(text_.size()),
      own_(kOwnCapacity, buckets_for(text_.size())) {
  own_.append(text_, 0, salt_);
}

LookupDrafter::Candidate& LookupDrafter::candidate(int token) {
  const auto found = find_token(candidates_, token);
  return found == candidates_.end() ? candidates_.emplace_back(Candidate{token}) : *found;
}

void LookupDrafter::add_matches(const NgramIndex& index, Feature first, const CopyState& state) {
  const auto feature_of = [first](Candidate& c, Feature feature) -> float& {
    return c.features[first + feature - kOwn];
  };
  matches_.clear();
  index.find(text_, salt_, matches_);
  float votes = 0;
  for (const NgramIndex::Match& match : matches_) {
    Candidate& c = candidate(match.token);
    const auto length = static_cast<float>(match.length);
    feature_of(c, kOwnLength) = std::max(feature_of(c, kOwnLength), length);
    feature_of(c, kOwnCount) += 1;
    feature_of(c, kOwnShare) += length * length;
    votes += length * length;
    if (first != kOwn) continue;
    const bool nearby =
        state.copied && match.position + kMaxBehind - state.cursor <= kMaxBehind + kMaxAhead;
    if (match.length > c.length || (nearby && match.length == c.length)) {
      c.position = match.position, c.length = match.length;
    }
    if (nearby) c.features[kNearCursor] = 1;
    if (match.position >= prompt_length_) c.features[kInReply] = 1;
  }
  for (Candidate& c : candidates_) {
    if (feature_of(c, kOwnCount) == 0) continue;
    feature_of(c, kOwn) = 1;
    feature_of(c, kOwnLength) = std::log(feature_of(c, kOwnLength));
    feature_of(c, kOwnCount) = std::log(feature_of(c, kOwnCount));
    feature_of(c, kOwnShare) /= votes;
    feature_of(c, kOwnAccuracy) = state.accuracy;
  }
}

void LookupDrafter::predict(const CopyState& state) {
  candidates_.clear();
  add_matches(own_, kOwn, state);
  add_matches(history_.replies, kHistory, state);
  if (state.copied && own_.contains(state.cursor)) {
    candidate(own_.token_at(state.cursor)).features[kAtCursor] = 1;
  }
  const float copying = std::log(1.0f + static_cast<float>(std::min(state.copied, 128)));
  float total = 1;  // The weight of "none of them".
  for (Candidate& c : candidates_) {
    c.features[kBias] = 1;
    c.features[kCopying] = std::max(c.features[kAtCursor], c.features[kNearCursor]) * copying / 2;
    const float score =
        std::inner_product(c.features.begin(), c.features.end(), history_.weights.begin(), 0.0f);
    total += c.prob = std::exp(std::min(score, 30.0f));
  }
  for (Candidate& c : candidates_) c.prob /= total;
}

const LookupDrafter::Candidate* LookupDrafter::likeliest(std::span<const uint32_t> mask) const {
  const Candidate* best = nullptr;
  for (const Candidate& c : candidates_) {
    const auto token = static_cast<uint32_t>(c.token);
    const bool allowed =
        mask.empty() || (token / 32 < mask.size() && mask[token / 32] >> token % 32 & 1);
    if (allowed && (!best || c.prob > best->prob)) best = &c;
  }
  return best;
}

void LookupDrafter::update_weights(int token) {
  for (const Candidate& c : candidates_) {
    const float step = history_.learning_rate * ((c.token == token ? 1.0f : 0.0f) - c.prob);
    for (int i = 0; i < kFeatureCount; ++i) history_.weights[i] += step * c.features[i];
  }
}

void LookupDrafter::advance(int token, CopyState& state) {
  const Candidate* best = likeliest();
  state.accuracy += kAccuracyRate * ((best && best->token == token ? 1.0f : 0.0f) - state.accuracy);
  const auto c = find_token(candidates_, token);
  const bool known = c != candidates_.end();
  if (known && c->features[kAtCursor] > 0) {
    state = {state.cursor + 1, state.copied + 1, 0, state.accuracy};
  } else if (known && c->features[kNearCursor] > 0) {
    state = {c->position + 1, state.copied + 1, 0, state.accuracy};
  } else if (known && c->length >= 2 + (state.copied > kMaxMisses)) {
    state = {c->position + 1, c->length + 1, 0, state.accuracy};
  } else {
    ++state.cursor;
    if (++state.missed > kMaxMisses) state.copied = 0;
  }
  text_.push_back(token);
}

void LookupDrafter::extend(const std::vector<int>& tokens) {
  for (int token : tokens) {
    predict(state_);
    update_weights(token);
    advance(token, state_);
    own_.append(text_, text_.size() - 1, salt_);
  }
}

LookupDrafter::Draft LookupDrafter::propose(const std::vector<int>& tail, int limit, float min_prob,
                                            std::span<const uint32_t> mask) {
  const size_t known = text_.size();
  CopyState state = state_;
  for (int token : tail) {
    predict(state);
    advance(token, state);
  }
  std::vector<int> tokens;
  std::vector<float> probs;
  for (float joint_prob = 1; std::ssize(tokens) < limit; mask = {}) {
    predict(state);
    const Candidate* best = likeliest(mask);
    if (!best || (joint_prob *= best->prob) < min_prob) break;
    tokens.push_back(best->token);
    probs.push_back(best->prob);
    advance(best->token, state);
  }
  text_.resize(known);
  return {std::move(tokens), std::move(probs)};
}

void LookupDrafter::add_to_history() {
  const std::span<const int> text(text_);
  history_.replies.end_text();
  history_.replies.append(text.subspan(prompt_length_ - std::min(prompt_length_, kPromptContext)),
                          0, salt_);
}

}  // namespace skipstone
