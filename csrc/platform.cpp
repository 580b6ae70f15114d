#include "platform.h"

#include <sys/mman.h>

#include <new>
#include <utility>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace skipstone {

Pages::Pages(size_t bytes) : size_(bytes) {
  if (bytes == 0) return;
  data_ =
      mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON | MAP_NORESERVE, -1, 0);
  if (data_ == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
  // A huge page is resident as a whole, so it only pays in a large region.
  if (bytes >= 8 << 20) madvise(data_, bytes, MADV_HUGEPAGE);
#endif
}

Pages::Pages(Pages&& other) noexcept { *this = std::move(other); }

Pages& Pages::operator=(Pages&& other) noexcept {
  std::swap(data_, other.data_);
  std::swap(size_, other.size_);
  return *this;
}

Pages::~Pages() {
  if (data_) munmap(data_, size_);
}

#if defined(__x86_64__)
void relax() { _mm_pause(); }
DefaultFloatMode::DefaultFloatMode() : saved_(_mm_getcsr()) { _mm_setcsr(_MM_MASK_MASK); }
DefaultFloatMode::~DefaultFloatMode() { _mm_setcsr(static_cast<unsigned>(saved_)); }
#elif defined(__aarch64__)
void relax() { asm volatile("yield"); }
DefaultFloatMode::DefaultFloatMode() { asm volatile("mrs %0, fpcr; msr fpcr, xzr" : "=r"(saved_)); }
DefaultFloatMode::~DefaultFloatMode() { asm volatile("msr fpcr, %0" : : "r"(saved_)); }
#else
void relax() {}
DefaultFloatMode::DefaultFloatMode() = default;
DefaultFloatMode::~DefaultFloatMode() = default;
#endif

}  // namespace skipstone
