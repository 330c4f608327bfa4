// Produces a frame's resized rows from top to bottom, reading each source row once.
#pragma once

#include <algorithm>
#include <cstring>
#include <optional>
#include <type_traits>

#include "driver.h"
#include "reader.h"
#include "scratch.h"

namespace fastpatch {

// A frame's rows of `In`, as rows of `T`: bytes may have to be widened to floats.
template <class In, class T>
class Rows : public Reader<In> {
 public:
  Rows(const Resize& resize, const Frame& frame)
      : Reader<In>(*resize.kernels, frame),
        resize_(resize),
        width_(frame.width),
        bytes_(kWidens ? 3 : 0, width_) {}

  void copy(Index y, T* const* planes) {
    if constexpr (kWidens) {
      In* const staged[3] = {bytes_[0], bytes_[1], bytes_[2]};
      const In* bytes[3] = {staged[0], staged[1], staged[2]};
      if (!this->find_in_place(y, y, width_, bytes)) this->read(y, staged);
      for (int c = 0; c < 3; ++c)
        resize_.kernels->widen(bytes[c], width_, resize_.widening(), planes[c]);
    } else {
      this->read(y, planes);
    }
  }

 private:
  static constexpr bool kWidens = !std::is_same_v<In, T>;
  const Resize& resize_;
  const Index width_;
  Lines<In> bytes_;
};

// The horizontal pass fills a ring of rows, which stays in the cache for the vertical pass.
template <class In, class T>
class Passes {
 public:
  Passes(const Resize& resize, Backlog& backlog)
      : backlog_(backlog),
        kernels_(*resize.kernels),
        horizontal_(*resize.horizontal),
        vertical_(*resize.vertical),
        widening_(resize.widening()),
        group_(kFloat ? kernels_.float_lanes : horizontal_.blocks.rows),
        reach_(kFloat ? horizontal_.taps.inputs + kTurnBytes / Index{sizeof(In)}
                      : horizontal_.blocks.reach),
        ring_rows_(vertical_.taps.width + group_),
        staged_(3 * group_, std::max(horizontal_.taps.inputs, reach_)),
        ring_(3 * ring_rows_, horizontal_.taps.outputs),
        tile_(1,
              kFloat ? tile_floats(horizontal_.taps) : 3 * group_ * horizontal_.blocks.tile_pairs),
        rows_(vertical_.taps.width + 1) {}

  void write_row(Rows<In, T>& reader, Index y, T* const* planes) {
    const Taps& taps = vertical_.taps;
    const Index start = taps.start[y], count = taps.count[y], width = horizontal_.taps.outputs;
    next_ = std::max(next_, start);
    while (next_ < start + count) horizontal_.identity ? copy_row(reader) : resize_group(reader);
    Index slot = start % ring_rows_;
    for (Index k = 0; k < count; ++k, slot = slot + 1 == ring_rows_ ? 0 : slot + 1) {
      rows_[k] = ring_[3 * slot];
    }
    rows_[count] = rows_[0];
    if constexpr (kFloat) {
      for (int c = 0; c < 3; ++c, next_channel(count)) {
        kernels_.float_vertical(taps, y, rows_.data(), width, planes[c]);
        backlog_.advance(width * count);
      }
    } else {
      const Column column{rows_.data(), &vertical_.column_words[y * vertical_.words_per_column()],
                          (count + 1) / 2, taps.precision, vertical_.wide};
      for (int c = 0; c < 3; ++c, next_channel(count)) {
        kernels_.vertical(column, width, planes[c]);
        backlog_.advance(width * column.pairs / 2);
      }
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
    return 3 * (widest + 2 * kMaxFloatLanes) * kMaxFloatLanes;
  }

  void next_channel(Index count) {
    for (Index k = 0; k <= count; ++k) rows_[k] += ring_.stride();
  }

  void copy_row(Rows<In, T>& reader) {
    const Index slot = next_ % ring_rows_;
    T* const planes[3] = {ring_[3 * slot], ring_[3 * slot + 1], ring_[3 * slot + 2]};
    reader.copy(next_++, planes);
  }

  void resize_group(Reader<In>& reader) {
    const In* in[3 * kMaxFloatLanes];
    T* out[3 * kMaxFloatLanes];
    const Index last = std::min(next_ + group_, vertical_.taps.inputs) - 1;
    int packed_bytes = 0;
    if constexpr (!kFloat) {
      if (!horizontal_.blocks.tiles.empty())
        packed_bytes = reader.find_packed(next_, last, group_, reach_, in);
    }
    Index slot = next_ % ring_rows_;
    for (int r = 0; r < group_; ++r, slot = slot + 1 == ring_rows_ ? 0 : slot + 1) {
      for (int c = 0; c < 3; ++c) out[3 * r + c] = ring_[3 * slot + c];
      const Index y = std::min(next_ + r, last);
      if (packed_bytes || reader.find_in_place(y, last, reach_, in + 3 * r)) continue;
      In* const staged[3] = {staged_[3 * r], staged_[3 * r + 1], staged_[3 * r + 2]};
      reader.read(y, staged);
      std::copy_n(staged, 3, in + 3 * r);
      backlog_.advance(horizontal_.taps.inputs);
    }
    next_ += group_;
    const Ahead ahead = reader.ahead(next_, group_);
    if constexpr (sizeof(In) == 4) {
      kernels_.float_horizontal(horizontal_.taps, in, {out, tile_[0], widening_, ahead});
    } else if constexpr (kFloat) {
      kernels_.widening_horizontal(horizontal_.taps, in, {out, tile_[0], widening_, ahead});
    } else {
      kernels_.horizontal(horizontal_.taps, horizontal_.blocks, in,
                          {std::max(packed_bytes, 1), out, tile_[0], ahead, backlog_});
    }
  }

  Backlog& backlog_;
  const Kernels& kernels_;
  const Axis& horizontal_;
  const Axis& vertical_;
  const Widening widening_;
  const int group_;
  const Index reach_, ring_rows_;
  Lines<In> staged_;
  Lines<T> ring_;
  Lines<std::conditional_t<kFloat, float, int32_t>> tile_;
  std::vector<const T*> rows_;
  Index next_ = 0;  // the first source row that is not yet in the ring
};

template <class In, class T>
class Resizer {
 public:
  Resizer(const Resize& resize, const Frame& frame, Backlog& backlog) : reader_(resize, frame) {
    if (resize.horizontal) passes_.emplace(resize, backlog);
  }

  void write_row(Index y, T* const* planes) {
    passes_ ? passes_->write_row(reader_, y, planes) : reader_.copy(y, planes);
  }

  // Where rows `first` to `last` already lie as planes of `T`, gives the first one's.
  bool find_in_place(Index first, Index last, Index reach, const T** planes) const {
    if constexpr (std::is_same_v<In, T>) {
      return !passes_ && reader_.find_in_frame(last, reach, planes) &&
             reader_.find_in_frame(first, reach, planes);
    } else {
      return false;
    }
  }

  const Reader<In>& reader() const { return reader_; }

 private:
  Rows<In, T> reader_;
  std::optional<Passes<In, T>> passes_;
};

}  // namespace fastpatch
