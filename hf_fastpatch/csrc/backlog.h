// Writing one band while the next is resized.
#pragma once

#include <cstddef>
#include <cstdint>

#include "platform.h"

namespace fastpatch {

// Streaming stores wait for memory, and the arithmetic could run meanwhile, but only if the two
// alternate every few dozen cache lines. So the horizontal pass reports its progress here, and the
// previous band is written piece by piece, in proportion. Only AVX-512 is quick enough to gain.
class Backlog {
 public:
  using Count = std::ptrdiff_t;
  using Write = void (*)(void* owner);

  Backlog() = default;
  Backlog(Write write_piece, void* owner) : write_piece_(write_piece), owner_(owner) {}

  FASTPATCH_INLINE void advance() {
    if ((done_ += kStep) >= due_) catch_up();
  }

  // Spreads the pieces over as much effort as has been reported since the last time.
  void add(Count pieces) {
    effort_per_piece_ = done_ / pieces + 1;
    pieces_ = pieces, done_ = 0, due_ = 0;
  }

  void finish() {
    for (; pieces_ > 0; --pieces_) write_piece_(owner_);
    due_ = kNever;
  }

 private:
  static constexpr Count kNever = PTRDIFF_MAX, kStep = 256;  // effort is in fractions of a step

  FASTPATCH_OUT_OF_LINE void catch_up() {
    for (; pieces_ > 0 && due_ <= done_; --pieces_, due_ += effort_per_piece_) write_piece_(owner_);
    if (pieces_ == 0) due_ = kNever;
  }

  Write write_piece_ = nullptr;
  void* owner_ = nullptr;
  Count pieces_ = 0, effort_per_piece_ = 0, done_ = 0, due_ = kNever;
};

}  // namespace fastpatch
