// The jobs, whose loops all instruction sets share.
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
  std::vector<int16_t> column_words;  // of a vertical axis, for one output after another
  bool identity;
  bool wide;  // some weight needs more than 16 bits

  Index words_per_column() const { return (taps.width + 1) / 2 * 4; }
};

// A rectangle of a picture that lies in one buffer. Strides are in bytes and of either sign.
struct Part {
  const uint8_t* data;
  Index channel_stride, row_stride, pixel_stride;
  Index top, left, height, width;
};

// A picture in one part, or in several that lie all below or all beside one another.
struct Frame {
  std::vector<Part> parts;
  Index height, width;
  bool floats;
  // If not null, a fourth channel holds alpha, and a value becomes blend[256 * alpha + value].
  // An alpha of 255 changes nothing.
  const uint8_t* blend;
};

struct Resize {
  const Kernels* kernels;
  const Axis* horizontal;  // both null: the size stays
  const Axis* vertical;
  float divisor, factor;  // if either is not 0, bytes are first made floats and scaled by it

  bool widens() const { return divisor != 0 || factor != 0; }
  Widening widening() const { return {factor != 0 ? factor : 1, divisor != 0 ? divisor : 1}; }
  bool in_floats(const Frame& frame) const { return frame.floats || widens(); }
  Index height(const Frame& frame) const {
    return vertical ? vertical->taps.outputs : frame.height;
  }
  Index width(const Frame& frame) const {
    return horizontal ? horizontal->taps.outputs : frame.width;
  }
};

// What resized pixels become, and where they go.
struct Output {
  Element element;
  const void* values;  // [3][256] elements for bytes (unused for uint8 output), or 3 Affine
  uint8_t* out;
  bool streaming;
};

// A band is patch * merge resized rows of all frames; its output is one contiguous run.
struct BandJob : Output {
  Resize resize;
  std::vector<Frame> frames;  // the last repeats until there are `temporal`
  Index patch, merge, temporal;
  bool channels_last;           // a patch is (y, x, channel), in place of (channel, frame, y, x)
  Index canvas_width;           // to the right of the picture, and below it, pixels are 0
  Index first_band, stop_band;  // the first goes to `out`
};

// Some rows of the three planes of a canvas, all of which lies at `out`.
struct PlaneJob : Output {
  Resize resize;
  Frame frame;
  Index canvas_height, canvas_width;  // to the right of the picture, and below it, elements are 0
  Index first_row, stop_row;
};

// Resized rows as they are: bytes become pixels of four bytes, and floats are rounded to 0..255.
struct RowJob {
  Resize resize;
  Frame frame;
  Index first_row, stop_row;
  uint8_t* out;  // where first_row goes
  Index channel_stride, row_stride;
  bool streaming = false;  // for floats
};

// Stored bytes as their values. The three channels take turns, with `run` bytes each.
struct RunJob : Output {
  const Kernels* kernels;
  const uint8_t* in;
  Index count, run;
};

inline int bytes_of(Element element) {
  return element == Element::u8 ? 1 : element == Element::f32 ? 4 : 2;
}

// The caller has checked the job against its buffers.
void run(const BandJob& job);
void run(const PlaneJob& job);
void run(const RowJob& job);
void run(const RunJob& job);

}  // namespace fastpatch
