// The rows of one pass, and the activations that ops hand to each other.
#pragma once

#include <utility>
#include <vector>

#include "runtime/platform.h"

namespace skipstone {

// What a pass does with a sequence's recurrent state. It has taken in the positions below `from`,
// and its journal holds the rest up to the span. The pass moves it to `to`, and journals the rest.
struct StateUpdate {
  int slot = -1, from = 0, to = 0;
  std::vector<std::pair<int, int>> snapshots = {};  // Positions at which to copy it, and where to.
};

// Consecutive positions of one sequence, which are consecutive rows of the pass.
struct Span {
  int start;    // The first position.
  int length;   // How many rows.
  int outputs;  // How many of the last rows the caller wants back.
  std::vector<int> pages;
  StateUpdate state_update = {};
};

struct Batch {
  std::vector<int> tokens;  // One for each row.
  std::vector<Span> spans;
  std::vector<const float*> inputs = {};  // Dense matrices, each with a row for each row.

  int rows() const { return static_cast<int>(tokens.size()); }
  void add_span(const std::vector<int>& ids, int start, int outputs, std::vector<int> pages) {
    tokens.insert(tokens.end(), ids.begin(), ids.end());
    spans.push_back({start, static_cast<int>(ids.size()), outputs, std::move(pages)});
  }
};

// A matrix with a row for each row of the pass.
struct Buffer {
  int width;   // Floats that mean something.
  int stride;  // Floats that an op may write.
  MappedMemory memory;

  float* row(int index) const { return memory.data<float>() + static_cast<size_t>(index) * stride; }
};

}  // namespace skipstone
