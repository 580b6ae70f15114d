#pragma once

#include <stdexcept>

namespace skipstone {

// Guards the core against its caller's mistakes. Python sees a ValueError.
inline void require(bool condition, const char* otherwise) {
  if (!condition) throw std::invalid_argument(otherwise);
}

}  // namespace skipstone
