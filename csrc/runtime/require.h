#pragma once

#include <stdexcept>

namespace skipstone {

// Checks an argument. Python sees a ValueError.
inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

}  // namespace skipstone
