// Measures what the machine can do on all of a runtime's threads, to set results against.
#pragma once

#include "runtime/runtime.h"

namespace skipstone {

// Bytes a second from a region of that size, with the best number of read streams.
double measure_read_rate(Runtime& runtime, size_t bytes);

// Multiply-adds a second on operands of 1, 2 or 4 bytes, by the kernels' own instructions.
double measure_mac_rate(Runtime& runtime, int operand_bytes);

}  // namespace skipstone
