#include "lookup/drafter.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

namespace skipstone {
namespace {

constexpr uint32_t kOwnCapacity = 1 << 24;  // More than any context, so a place is a position.
constexpr size_t kLeadIn = 8;               // Tokens of its prompt that go with a finished reply.
constexpr int kBehind = 6, kAhead = 12;     // How far from the cursor a copy may pick up again.
constexpr int kPatience = 8;                // Tokens after which a copy counts as over.
constexpr float kRecordRate = 0.1f;

uint32_t buckets_for(size_t tokens) {
  return std::bit_ceil(static_cast<uint32_t>(std::clamp<size_t>(tokens, 2048, 1 << 17)));
}

// Xcode 14's standard library has no std::ranges::find.
auto find_token(auto& candidates, int token) {
  return std::find_if(candidates.begin(), candidates.end(),
                      [token](const auto& c) { return c.token == token; });
}

}  // namespace

History::History(uint32_t capacity, const Clues& weights, float learning_rate)
    : replies(capacity, buckets_for(capacity)), weights(weights), learning_rate(learning_rate) {}

Lookup::Lookup(History& history, uint64_t owner, std::vector<int> prompt)
    : history_(history),
      owner_(owner),
      text_(std::move(prompt)),
      prompt_length_(text_.size()),
      own_(kOwnCapacity, buckets_for(text_.size())) {
  own_.append(text_, 0, owner_);
}

Lookup::Candidate& Lookup::candidate(int token) {
  const auto found = find_token(candidates_, token);
  return found == candidates_.end() ? candidates_.emplace_back(Candidate{token}) : *found;
}

void Lookup::gather(const Corpus& corpus, Clue first, const Trail& trail) {
  const auto of = [first](Candidate& c, Clue clue) -> float& {
    return c.clues[first + clue - kOwn];
  };
  matches_.clear();
  corpus.find(text_, owner_, matches_);
  float votes = 0;
  for (const Corpus::Match& match : matches_) {
    Candidate& c = candidate(match.token);
    const auto length = static_cast<float>(match.length);
    of(c, kOwnLength) = std::max(of(c, kOwnLength), length);
    of(c, kOwnCount) += 1;
    of(c, kOwnShare) += length * length;
    votes += length * length;
    if (first != kOwn) continue;
    const bool nearby = trail.copied && match.place + kBehind - trail.cursor <= kBehind + kAhead;
    if (match.length > c.length || (nearby && match.length == c.length)) {
      c.place = match.place, c.length = match.length;
    }
    if (nearby) c.clues[kNearby] = 1;
    if (match.place >= prompt_length_) c.clues[kInReply] = 1;
  }
  for (Candidate& c : candidates_) {
    if (of(c, kOwnCount) == 0) continue;
    of(c, kOwn) = 1;
    of(c, kOwnLength) = std::log(of(c, kOwnLength));
    of(c, kOwnCount) = std::log(of(c, kOwnCount));
    of(c, kOwnShare) /= votes;
    of(c, kOwnRecord) = trail.record;
  }
}

void Lookup::predict(const Trail& trail) {
  candidates_.clear();
  gather(own_, kOwn, trail);
  gather(history_.replies, kPast, trail);
  if (trail.copied && own_.holds(trail.cursor)) {
    candidate(own_.token_at(trail.cursor)).clues[kInStep] = 1;
  }
  const float copying = std::log(1.0f + static_cast<float>(std::min(trail.copied, 128)));
  float total = 1;  // For none of them.
  for (Candidate& c : candidates_) {
    c.clues[kAny] = 1;
    c.clues[kCopying] = std::max(c.clues[kInStep], c.clues[kNearby]) * copying / 2;
    const float score =
        std::inner_product(c.clues.begin(), c.clues.end(), history_.weights.begin(), 0.0f);
    total += c.chance = std::exp(std::min(score, 30.0f));
  }
  for (Candidate& c : candidates_) c.chance /= total;
}

const Lookup::Candidate* Lookup::likeliest(std::span<const uint32_t> mask) const {
  const Candidate* best = nullptr;
  for (const Candidate& c : candidates_) {
    const auto token = static_cast<uint32_t>(c.token);
    const bool allowed =
        mask.empty() || (token / 32 < mask.size() && mask[token / 32] >> token % 32 & 1);
    if (allowed && (!best || c.chance > best->chance)) best = &c;
  }
  return best;
}

void Lookup::learn(int token) {
  for (const Candidate& c : candidates_) {
    const float step = history_.learning_rate * ((c.token == token ? 1.0f : 0.0f) - c.chance);
    for (int i = 0; i < kClues; ++i) history_.weights[i] += step * c.clues[i];
  }
}

void Lookup::advance(int token, Trail& trail) {
  const Candidate* best = likeliest();
  trail.record += kRecordRate * ((best && best->token == token ? 1.0f : 0.0f) - trail.record);
  const auto c = find_token(candidates_, token);
  const bool known = c != candidates_.end();
  if (known && c->clues[kInStep] > 0) {
    trail = {trail.cursor + 1, trail.copied + 1, 0, trail.record};
  } else if (known && c->clues[kNearby] > 0) {
    trail = {c->place + 1, trail.copied + 1, 0, trail.record};
  } else if (known && c->length >= 2 + (trail.copied > kPatience)) {
    trail = {c->place + 1, c->length + 1, 0, trail.record};
  } else {
    ++trail.cursor;
    if (++trail.missed > kPatience) trail.copied = 0;
  }
  text_.push_back(token);
}

void Lookup::extend(const std::vector<int>& tokens) {
  for (int token : tokens) {
    predict(trail_);
    learn(token);
    advance(token, trail_);
    own_.append(text_, text_.size() - 1, owner_);
  }
}

Lookup::Guesses Lookup::guess(const std::vector<int>& tail, int limit, float floor,
                              std::span<const uint32_t> mask) {
  const size_t known = text_.size();
  Trail trail = trail_;
  for (int token : tail) {
    predict(trail);
    advance(token, trail);
  }
  Guesses guesses;
  for (float all = 1; std::ssize(guesses.tokens) < limit; mask = {}) {
    predict(trail);
    const Candidate* best = likeliest(mask);
    if (!best || (all *= best->chance) < floor) break;
    guesses.tokens.push_back(best->token);
    guesses.chances.push_back(best->chance);
    advance(best->token, trail);
  }
  text_.resize(known);
  return guesses;
}

void Lookup::publish() {
  const std::span<const int> text(text_);
  history_.replies.separate();
  history_.replies.append(text.subspan(prompt_length_ - std::min(prompt_length_, kLeadIn)), 0,
                          owner_);
}

}  // namespace skipstone
