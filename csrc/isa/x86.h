// What the x86 vector types share. Tests define SKIPSTONE_EMULATE to run, through SIMDe, the
// instruction sets that their CPU lacks.
#pragma once

#ifdef SKIPSTONE_EMULATE
#include "tests/emulate.h"
#else
#include <immintrin.h>
#endif

#define SKIPSTONE_UNROLL _Pragma("GCC unroll 32")

namespace skipstone::SKIPSTONE_ISA {

// Hides a running sum from the optimiser. Left alone, it regroups an unrolled chain of integer
// additions into a tree, whose partial sums no longer fit in the registers.
template <typename Register>
SKIPSTONE_INLINE Register pinned(Register sum) {
#ifndef SKIPSTONE_EMULATE
  asm volatile("" : "+v"(sum));
#endif
  return sum;
}

}  // namespace skipstone::SKIPSTONE_ISA
