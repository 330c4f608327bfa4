// Writing one band while the next is resized.
#pragma once

#include <cstddef>
#include <cstdint>

#include "platform.h"

namespace fastpatch {

// Streaming stores wait for memory, and the arithmetic could run meanwhile, but only if the two
// alternate every few dozen cache lines. So reading and resizing report their progress here, and
// the previous band is written piece by piece, in proportion.
class Backlog {
 public:
  using Count = std::ptrdiff_t;
  using Write = void (*)(void* owner);

  Backlog() = default;
  Backlog(Write write_piece, void* owner) : write_piece_(write_piece), owner_(owner) {}

  // The unit of effort is about the time that one pixel takes to read.
  FASTPATCH_INLINE void advance(Count effort = kStep) {
    if ((done_ += effort) >= due_) catch_up();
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
  static constexpr Count kNever = PTRDIFF_MAX, kStep = 256;

  FASTPATCH_OUT_OF_LINE void catch_up() {
    for (; pieces_ > 0 && due_ <= done_; --pieces_, due_ += effort_per_piece_) write_piece_(owner_);
    if (pieces_ == 0) due_ = kNever;
  }

  Write write_piece_ = nullptr;
  void* owner_ = nullptr;
  Count pieces_ = 0, effort_per_piece_ = 0, done_ = 0, due_ = kNever;
};

}  // namespace fastpatch
