// The loop over bands that all instruction sets share.
#pragma once

#include <vector>

#include "kernels.h"

namespace fastpatch {

// An axis's taps, with their arrangement for one instruction set if the axis is horizontal.
struct Axis {
  Axis(Taps checked_taps, const Kernels* kernels);

  Taps taps;
  const Kernels* arranged_for;  // null for a vertical axis
  Blocks blocks;
  bool identity;
  bool wide;  // some weight needs more than 16 bits
};

// Some consecutive rows of a three-channel picture. Strides are in bytes and of either sign.
struct Frame {
  const uint8_t* data;
  Index channel_stride, row_stride, pixel_stride;
  Index first_row, rows, width;
};

// A band is patch_height * merge resized rows of all frames; its output is one contiguous run.
struct Job {
  const Kernels* kernels;
  std::vector<Frame> frames;  // the last repeats until there are `temporal`
  bool float_input;
  const Axis* horizontal;  // both null: no resize
  const Axis* vertical;
  Index patch_height, patch_width, merge, temporal;
  Index first_band, stop_band;
  Element element;
  const void* values;  // [3][256] elements for uint8 input (unused for uint8 output), or 3 Affine
  uint8_t* out;        // where first_band goes
  bool streaming;
};

inline int bytes_of(Element element) {
  return element == Element::u8 ? 1 : element == Element::f32 ? 4 : 2;
}

// The caller has checked the job against its buffers.
void run(const Job& job);

}  // namespace fastpatch
