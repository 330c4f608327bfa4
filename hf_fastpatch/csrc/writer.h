// Writes one contiguous run of output, piece by piece.
#pragma once

#include <algorithm>
#include <cstring>
#include <utility>

#include "kernels.h"
#include "platform.h"
#include "scratch.h"

namespace fastpatch {

// Kernels overshoot, so a piece goes straight to the output only where later ones will cover that
// up. Otherwise, and for streaming stores, which need whole cache lines, it passes through L1.
class Writer {
 public:
  Writer(const Kernels& kernels, bool streaming, Index largest_piece, uint8_t* out, Index bytes)
      : kernels_(kernels),
        streaming_(streaming && kernels.stream),
        largest_piece_(largest_piece),
        buffer_(1, largest_piece + 64),
        out_(out),
        end_(out + bytes) {}

  uint8_t* next_piece() const { return direct() ? out_ : buffer_[0] + held_; }

  // Whether the next piece is whole cache lines, which its maker can stream by itself.
  bool can_claim(Index bytes) const {
    return streaming_ && !held_ && (reinterpret_cast<uintptr_t>(out_) | bytes) % 64 == 0;
  }

  // For a caller that streams a piece by itself.
  uint8_t* claim(Index bytes) { return std::exchange(out_, out_ + bytes); }

  void commit(Index bytes) {
    Index done = bytes;
    if (streaming_) {
      held_ += bytes;
      const Index head = std::min<Index>(held_, (0 - reinterpret_cast<uintptr_t>(out_)) % 64);
      if (head) std::memcpy(out_, buffer_[0], head);
      done = head + (held_ - head) / 64 * 64;
      kernels_.stream(out_ + head, buffer_[0] + head, done - head);
      held_ -= done;
      if (held_) std::memmove(buffer_[0], buffer_[0] + done, 64);
    } else {
      if (!direct()) std::memcpy(out_, buffer_[0], done);
      // The next piece's memory is fetched while that piece is computed.
      for (Index i = done; i < 2 * done; i += 64) prefetch(reinterpret_cast<uintptr_t>(out_) + i);
    }
    out_ += done;
  }

  void finish() {
    std::memcpy(out_, buffer_[0], held_);
    if (streaming_) kernels_.fence();
  }

 private:
  bool direct() const { return !streaming_ && end_ - out_ >= largest_piece_ + kSlack; }

  const Kernels& kernels_;
  const bool streaming_;
  const Index largest_piece_;
  Lines<uint8_t> buffer_;
  uint8_t* out_;
  const uint8_t* const end_;
  Index held_ = 0;
};

}  // namespace fastpatch
