// Produces a frame's resized rows from top to bottom, reading each source row once.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <type_traits>

#include "driver.h"
#include "scratch.h"

namespace fastpatch {

// Copies one source row into three planes.
template <class T>
void read_row(const Kernels& kernels, const Frame& frame, Index y, T* const* planes) {
  const uint8_t* row = frame.data + (y - frame.first_row) * frame.row_stride;
  const Index step = frame.pixel_stride, width = frame.width;
  if constexpr (sizeof(T) == 1) {
    if ((step == 3 || step == 4) && std::abs(frame.channel_stride) == 1) {
      if (frame.channel_stride == 1) {
        return kernels.deinterleave(row, static_cast<int>(step), width, planes);
      }
      uint8_t* const reversed[3] = {planes[2], planes[1], planes[0]};
      return kernels.deinterleave(row - 2, static_cast<int>(step), width, reversed);
    }
  }
  for (int c = 0; c < 3; ++c) {
    const uint8_t* in = row + c * frame.channel_stride;
    T* const plane = planes[c];
    if (step == sizeof(T)) {
      std::memcpy(plane, in, width * sizeof(T));
    } else {
      for (Index x = 0; x < width; ++x) std::memcpy(plane + x, in + x * step, sizeof(T));
    }
  }
}

template <class T>
class Resizer {
 public:
  Resizer(const Job& job, const Frame& frame)
      : kernels_(*job.kernels),
        frame_(frame),
        horizontal_(*job.horizontal),
        vertical_(*job.vertical),
        group_(kFloat ? kernels_.float_lanes : kLines),
        reach_(kFloat ? frame.width + kMaxFloatLanes : horizontal_.blocks.reach),
        ring_rows_(vertical_.taps.width + group_),
        staged_(3 * group_, std::max(frame.width, reach_)),
        ring_(3 * ring_rows_, horizontal_.taps.outputs),
        tile_(1, kFloat ? tile_floats(horizontal_.taps) : 0),
        rows_(vertical_.taps.width + 1),
        weights_(rows_.size()),
        words_(rows_.size()) {}

  void write_row(Index y, T* const* planes) {
    const Taps& taps = vertical_.taps;
    const Index start = taps.start[y], count = taps.count[y], width = horizontal_.taps.outputs;
    next_ = std::max(next_, start);
    while (next_ < start + count) horizontal_.identity ? copy_row() : resize_group();
    Index slot = start % ring_rows_;
    for (Index k = 0; k < count; ++k, slot = slot + 1 == ring_rows_ ? 0 : slot + 1) {
      rows_[k] = ring_[3 * slot];
    }
    rows_[count] = rows_[0];
    if constexpr (kFloat) {
      for (int c = 0; c < 3; ++c, next_channel(count)) {
        kernels_.float_vertical(taps, y, rows_.data(), width, planes[c]);
      }
    } else {
      const Column column = column_at(y);
      for (int c = 0; c < 3; ++c, next_channel(count)) kernels_.vertical(column, width, planes[c]);
    }
  }

 private:
  static constexpr bool kFloat = std::is_same_v<T, float>;

  static Index tile_floats(const Taps& taps) {
    Index widest = 0;
    for (Index first = 0; first < taps.outputs; first += kFloatTile) {
      const Index last = std::min(first + kFloatTile, taps.outputs) - 1;
      widest = std::max<Index>(widest, taps.start[last] + taps.count[last] - taps.start[first]);
    }
    return (widest + kMaxFloatLanes) * kMaxFloatLanes;
  }

  void next_channel(Index count) {
    for (Index k = 0; k <= count; ++k) rows_[k] += ring_.stride();
  }

  Column column_at(Index y) {
    const Taps& taps = vertical_.taps;
    const Index count = taps.count[y];
    std::copy_n(&taps.weight[y * taps.width], count, weights_.begin());
    weights_[count] = 0;
    for (Index k = 0; k < count; k += 2) {
      const int16_t words[4] = {low_word(weights_[k]), low_word(weights_[k + 1]),
                                high_word(weights_[k]), high_word(weights_[k + 1])};
      std::memcpy(&words_[k], words, sizeof words);
    }
    return {rows_.data(),    weights_.data(), words_.data(),
            (count + 1) / 2, taps.precision,  vertical_.wide};
  }

  Index offset_of(Index y) const { return (y - frame_.first_row) * frame_.row_stride; }

  // Planar rows are read in place wherever the kernel's overshoot stays inside the frame's memory.
  bool readable_in_place(Index y) const {
    constexpr Index size = sizeof(T);
    const Index top_row = std::max<Index>(0, (frame_.rows - 1) * frame_.row_stride);
    const auto address = reinterpret_cast<uintptr_t>(frame_.data);
    return frame_.pixel_stride == size &&
           (address | frame_.row_stride | frame_.channel_stride) % size == 0 &&
           offset_of(y) + reach_ * size <= top_row + frame_.width * size;
  }

  // One channel's share of the next group of rows.
  Ahead ahead_of(int c) const {
    const Index row_bytes = frame_.width * frame_.pixel_stride;
    const bool planar = frame_.pixel_stride == 1;
    Ahead ahead{{}, planar ? row_bytes : frame_.pixel_stride <= 4 ? row_bytes / 3 : 0};
    for (int r = 0; r < kLines; ++r) {
      ahead.line[r] = reinterpret_cast<uintptr_t>(frame_.data) + offset_of(next_ + kLines + r) +
                      c * (planar ? frame_.channel_stride : ahead.bytes);
    }
    return ahead;
  }

  void copy_row() {
    const Index slot = next_ % ring_rows_;
    T* const planes[3] = {ring_[3 * slot], ring_[3 * slot + 1], ring_[3 * slot + 2]};
    read_row(kernels_, frame_, next_++, planes);
  }

  void resize_group() {
    const T* in[3][kMaxFloatLanes];
    T* out[3][kMaxFloatLanes];
    Index slot = next_ % ring_rows_;
    for (int r = 0; r < group_; ++r, slot = slot + 1 == ring_rows_ ? 0 : slot + 1) {
      const Index y = std::min(next_ + r, frame_.first_row + frame_.rows - 1);
      T* const planes[3] = {staged_[3 * r], staged_[3 * r + 1], staged_[3 * r + 2]};
      const bool in_place = readable_in_place(y);
      if (!in_place) read_row(kernels_, frame_, y, planes);
      for (int c = 0; c < 3; ++c) {
        const uint8_t* source = frame_.data + offset_of(y) + c * frame_.channel_stride;
        in[c][r] = in_place ? reinterpret_cast<const T*>(source) : planes[c];
        out[c][r] = ring_[3 * slot + c];
      }
    }
    for (int c = 0; c < 3; ++c) {
      if constexpr (kFloat) {
        // The next call reads the next channel, or the first channel of the next group.
        const Index ahead =
            c < 2 ? frame_.channel_stride : group_ * frame_.row_stride - 2 * frame_.channel_stride;
        kernels_.float_horizontal(horizontal_.taps, in[c], out[c], tile_[0],
                                  readable_in_place(next_) ? ahead : 0);
      } else {
        kernels_.horizontal(horizontal_.taps, horizontal_.blocks, in[c], out[c], ahead_of(c));
      }
    }
    next_ += group_;
  }

  const Kernels& kernels_;
  const Frame& frame_;
  const Axis& horizontal_;
  const Axis& vertical_;
  const int group_;
  const Index reach_, ring_rows_;
  Lines<T> staged_, ring_;
  Lines<float> tile_;
  std::vector<const T*> rows_;
  std::vector<int32_t> weights_, words_;
  Index next_ = 0;  // the first source row that is not yet in the ring
};

}  // namespace fastpatch
