// What AVX2 and AVX-512 share. Tests define SKIPSTONE_EMULATE to run the instruction sets that
// their CPU lacks through SIMDe.
#pragma once

namespace skipstone::SKIPSTONE_ISA {
#ifdef SKIPSTONE_VNNI
inline constexpr bool kHasInt8Dot = true;
#else
inline constexpr bool kHasInt8Dot = false;
#endif
inline constexpr int kByteOffset = 128;
}  // namespace skipstone::SKIPSTONE_ISA

#ifdef SKIPSTONE_EMULATE
#include "isa/x86_emulated.h"
#else
#include <immintrin.h>

#define SKIPSTONE_UNROLL _Pragma("GCC unroll 32")
// Each VNNI instruction has a VEX and an AVX-512 encoding, and assemblers default to the second.
#ifdef __AVX512F__
#define SKIPSTONE_ENCODING ""
#else
#define SKIPSTONE_ENCODING "%{vex%} "
#endif

namespace skipstone::SKIPSTONE_ISA {

// `dot_int16` and `dot_int8` on one register of either width. They are assembly because the
// optimiser otherwise regroups the sums and copies them between element types, until a tile spills.
template <typename Register>
SKIPSTONE_INLINE Register madd_int16(Register sum, Register a, Register b) {
  if constexpr (kHasInt8Dot) {
    asm volatile(SKIPSTONE_ENCODING "vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  } else {
    Register product;
    asm("vpmaddwd %2, %1, %0" : "=v"(product) : "v"(a), "v"(b));
    asm volatile("vpaddd %1, %0, %0" : "+v"(sum) : "v"(product));
  }
  return sum;
}
template <typename Register>
SKIPSTONE_INLINE Register madd_int8(Register sum, Register u8, Register s8) {
  if constexpr (kHasInt8Dot) {
    asm volatile(SKIPSTONE_ENCODING "vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(u8), "v"(s8));
    return sum;
  }
  Register product, out;  // Not in place, because several sums start from one register.
  asm("vpmaddubsw %2, %1, %0" : "=v"(product) : "v"(u8), "v"(s8));
  asm volatile("vpaddw %2, %1, %0" : "=v"(out) : "v"(product), "v"(sum));
  return out;
}

// Stops the optimiser from loading the value again for each use.
template <typename Register>
SKIPSTONE_INLINE Register keep_in_register(Register value) {
  asm("" : "+v"(value));
  return value;
}

}  // namespace skipstone::SKIPSTONE_ISA
#endif
