// Dividing an encoder's batch into passes, each of which takes some whole sequences through all
// layers. No result depends on the division.
#pragma once

#include <span>
#include <vector>

namespace skipstone::encoder {

struct Schedule {
  using Sequences = std::vector<int>;  // Indexes into the batch.

  // Run one after the other, each on all threads.
  std::vector<Sequences> shared;
  // Run side by side, each on one thread, which takes the next when it is free. That needs no
  // barrier, and keeps a pass's rows in one core's cache.
  std::vector<Sequences> solo;
};

// With `in_order`, all passes are shared and keep the batch's order.
Schedule divide_into_passes(std::span<const int> lengths, int threads, bool in_order);

}  // namespace skipstone::encoder
