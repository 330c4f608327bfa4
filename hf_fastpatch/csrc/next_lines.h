// Prefetching that is spread over other work.
#pragma once

#include "kernels.h"
#include "platform.h"

namespace fastpatch {

// Prefetches the lines that are read next from front to back, a share at each step: a burst would
// stall the arithmetic.
class NextLines {
 public:
  NextLines(const uintptr_t* lines, Index count, Index bytes, Index steps)
      : line_(lines),
        last_(lines + count - 1),
        bytes_(bytes),
        share_(count * ((bytes + 127) / 128 * 128) / steps + 1),
        next_(*lines),
        stop_(next_ + bytes) {}

  FASTPATCH_INLINE void step() {
    for (due_ += share_; due_ >= 128; due_ -= 128, next_ += 128) {
      if (next_ >= stop_ && line_ != last_) next_ = *++line_, stop_ = next_ + bytes_;
      prefetch(next_), prefetch(next_ + 64);
    }
  }

 private:
  const uintptr_t *line_, *const last_;
  const Index bytes_, share_;
  uintptr_t next_, stop_;
  Index due_ = 0;
};

}  // namespace fastpatch
