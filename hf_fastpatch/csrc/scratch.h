// Cache-line-aligned working memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace fastpatch {

using Index = std::ptrdiff_t;

// Kernels work in whole vectors, so they may touch this many bytes past the end of a scratch line.
constexpr Index kSlack = 256;

template <class T>
class Lines {
 public:
  Lines() = default;
  // Lines start an odd number of cache lines apart, so that they spread over the cache's sets.
  Lines(Index count, Index length)
      : stride_(((length * kSize + kSlack + 63) / 64 | 1) * 64 / kSize),
        memory_(new T[count * stride_ + 64]()),
        first_(memory_.get() + (0 - reinterpret_cast<uintptr_t>(memory_.get())) % 64 / kSize) {}

  T* operator[](Index line) const { return first_ + line * stride_; }
  Index stride() const { return stride_; }

 private:
  static constexpr Index kSize = sizeof(T);
  Index stride_ = 0;
  std::unique_ptr<T[]> memory_;
  T* first_ = nullptr;
};

}  // namespace fastpatch
