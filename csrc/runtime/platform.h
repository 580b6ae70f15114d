// Everything that depends on the operating system, or on the CPU outside the kernels.
#pragma once

#include <cstddef>
#include <cstdint>

namespace skipstone {

// Zeroed, page-aligned memory that becomes resident only where it is touched.
class MappedMemory {
 public:
  MappedMemory() = default;
  explicit MappedMemory(size_t bytes);  // Throws std::bad_alloc.
  MappedMemory(MappedMemory&& other) noexcept;
  MappedMemory& operator=(MappedMemory&& other) noexcept;
  ~MappedMemory();

  template <typename T = uint8_t>
  T* data() const {
    return static_cast<T*>(data_);
  }
  size_t size() const { return size_; }

  // Makes room for `count` items and returns them. Growing discards the contents.
  template <typename T>
  T* reserve(size_t count) {
    if (count * sizeof(T) > size_) *this = MappedMemory(count * sizeof(T) * 2);
    return data<T>();
  }

 private:
  void* data_ = nullptr;
  size_t size_ = 0;
};

// Whether the CPU has AVX-VNNI, or Arm's dot-product instructions. Not every compiler can ask.
bool has_int8_dot();

// Tells the CPU that this thread is spinning.
void cpu_relax();

// Puts this thread in the default floating-point mode while it lives. Other libraries in the
// process may have chosen to flush denormals, which would change the bits.
class DefaultFloatMode {
 public:
  DefaultFloatMode();
  ~DefaultFloatMode();
  DefaultFloatMode(const DefaultFloatMode&) = delete;

 private:
  uint64_t saved_ = 0;
};

}  // namespace skipstone
