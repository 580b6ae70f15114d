// What the x86 vector types share. Tests define SKIPSTONE_EMULATE to run, through SIMDe, the
// instruction sets that their CPU lacks.
#pragma once

#ifdef SKIPSTONE_EMULATE
#include "isa/x86_emulated.h"
#define SKIPSTONE_UNROLL _Pragma("GCC unroll 1")  // Unrolled, it would take minutes to compile.
#else
#include <immintrin.h>
#define SKIPSTONE_UNROLL _Pragma("GCC unroll 32")
#endif

// Each VNNI instruction has two encodings, and assemblers take AVX-512's unless they are told.
#ifdef __AVX512F__
#define SKIPSTONE_ENCODING ""
#else
#define SKIPSTONE_ENCODING "%{vex%} "
#endif

namespace skipstone::SKIPSTONE_ISA {

#ifdef SKIPSTONE_VNNI
inline constexpr bool kHasInt8Dot = true;
#else
inline constexpr bool kHasInt8Dot = false;
#endif
inline constexpr int kByteOffset = 128;

// The integer multiply-adds, on a register of either width. They are assembly because the optimiser
// otherwise regroups the sums and copies them between element types, until a tile no longer fits in
// the registers. Each is named for its multiplying instruction, and adds its result to `sum`.
#ifndef SKIPSTONE_EMULATE
template <typename Register>
SKIPSTONE_INLINE Register vpmaddwd(Register sum, Register a, Register b) {
  Register product;
  asm("vpmaddwd %2, %1, %0" : "=v"(product) : "v"(a), "v"(b));
  asm volatile("vpaddd %1, %0, %0" : "+v"(sum) : "v"(product));
  return sum;
}
template <typename Register>
SKIPSTONE_INLINE Register vpmaddubsw(Register sum, Register u8, Register s8) {
  Register product, out;  // Not in place, because several sums start from one register.
  asm("vpmaddubsw %2, %1, %0" : "=v"(product) : "v"(u8), "v"(s8));
  asm volatile("vpaddw %2, %1, %0" : "=v"(out) : "v"(product), "v"(sum));
  return out;
}
template <typename Register>
SKIPSTONE_INLINE Register vpdpwssd(Register sum, Register a, Register b) {
  asm volatile(SKIPSTONE_ENCODING "vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}
template <typename Register>
SKIPSTONE_INLINE Register vpdpbusd(Register sum, Register u8, Register s8) {
  asm volatile(SKIPSTONE_ENCODING "vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(u8), "v"(s8));
  return sum;
}

// Keeps a loaded value in its register, where the optimiser would load it again for each use.
template <typename Register>
SKIPSTONE_INLINE Register keep_in_register(Register value) {
  asm("" : "+v"(value));
  return value;
}
#endif

}  // namespace skipstone::SKIPSTONE_ISA
