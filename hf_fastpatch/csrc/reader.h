// Reads a frame's rows into three planes, however its pixels lie in memory.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "driver.h"
#include "next_lines.h"
#include "platform.h"
#include "scratch.h"

namespace fastpatch {

template <class T>
class Reader {
 public:
  Reader(const Kernels& kernels, const Frame& frame)
      : kernels_(kernels),
        frame_(frame),
        turned_(is_turned(frame.parts[0])),
        turned_rows_(turned_ ? 3 * kTileRows : 0, frame.width) {}

  void read(Index y, T* const* planes) {
    if (turned_) {
      if (y < tile_top_ || y >= tile_stop_) turn_rows_from(y);
      for (int c = 0; c < 3; ++c) {
        std::memcpy(planes[c], turned_rows_[c * kTileRows + y - tile_top_], frame_.width * kSize);
      }
      return;
    }
    for (const Part& part : frame_.parts) {
      if (!holds(part, y)) continue;
      T* const within[3] = {planes[0] + part.left, planes[1] + part.left, planes[2] + part.left};
      read_run(row_of(part, y), part.channel_stride, part.pixel_stride, part.width, within);
    }
  }

  // Finds a row that needs no copy. It stays in place until a row after `last` is read.
  bool find_in_place(Index y, Index last, Index reach, const T** planes) const {
    if (y < tile_top_ || last >= tile_stop_ || reach > turned_rows_.stride())
      return find_in_frame(y, reach, planes);
    for (int c = 0; c < 3; ++c) planes[c] = turned_rows_[c * kTileRows + y - tile_top_];
    return true;
  }

  // Planar rows need no copy where `reach` elements from their start stay inside their memory.
  bool find_in_frame(Index y, Index reach, const T** planes) const {
    const Part& part = part_at(y);
    const auto address = reinterpret_cast<uintptr_t>(part.data);
    if (frame_.blend || part.pixel_stride != kSize ||
        (address | part.row_stride | part.channel_stride) % kSize != 0 ||
        !reaches(part, y, reach)) {
      return false;
    }
    for (int c = 0; c < 3; ++c) {
      planes[c] = reinterpret_cast<const T*>(row_of(part, y) + c * part.channel_stride);
    }
    return true;
  }

  // The same for rows of packed RGB pixels. Returns a pixel's bytes, or 0 if a row needs a copy.
  int find_packed(Index first, Index last, int rows, Index reach, const T** lines) const {
    const Index step = frame_.parts[0].pixel_stride;
    if (frame_.blend || (step != 3 && step != 4)) return 0;
    for (int r = 0; r < rows; ++r) {
      const Index y = std::min(first + r, last);
      const Part& part = part_at(y);
      // A load may pass the last pixel that it is for by two pixels.
      if (part.channel_stride != 1 || part.pixel_stride != step || !reaches(part, y, reach + 2)) {
        return 0;
      }
      lines[3 * r] = row_of(part, y);
    }
    return static_cast<int>(step);
  }

  // The memory of `rows` rows from y on, as three lines for each, in the order of their addresses.
  Ahead ahead(Index y, int rows) const {
    const Part& part = part_at(y);
    const Index step = std::abs(part.pixel_stride);
    const bool planar = step == kSize, packed = step == 3 * kSize || step == 4 * kSize;
    Ahead ahead;
    ahead.count = 3 * rows;
    ahead.bytes = turned_ ? 0 : planar ? part.width * kSize : packed ? part.width * step / 3 : 0;
    uintptr_t row = reinterpret_cast<uintptr_t>(part.data) + (y - part.top) * part.row_stride +
                    std::min<Index>(0, part.width * part.pixel_stride);
    for (int r = 0; r < rows; ++r, row += part.row_stride) {
      for (int c = 0; c < 3; ++c) {
        ahead.line[planar ? c * rows + r : 3 * r + c] =
            row + c * (planar ? part.channel_stride : ahead.bytes);
      }
    }
    return ahead;
  }

  void prefetch_row(Index y) const {
    const Ahead row = ahead(y, 1);
    NextLines(row.line, row.count, row.bytes, 1).step();
  }

 private:
  static constexpr Index kSize = sizeof(T), kTileRows = kTurnBytes / kSize;

  // The first part that holds the row; past the end, the last part.
  const Part& part_at(Index y) const {
    for (const Part& part : frame_.parts) {
      if (holds(part, y)) return part;
    }
    return frame_.parts.back();
  }

  static bool holds(const Part& part, Index y) {
    return y >= part.top && y < part.top + part.height;
  }

  // Whether the part has the whole row, and `reach` pixels from its start stay inside its memory.
  bool reaches(const Part& part, Index y, Index reach) const {
    const Index last_row = std::max<Index>(0, (part.height - 1) * part.row_stride);
    return part.width == frame_.width &&
           (y - part.top) * part.row_stride + (reach - part.width) * part.pixel_stride <= last_row;
  }

  static const uint8_t* row_of(const Part& part, Index y) {
    return part.data + (y - part.top) * part.row_stride;
  }

  // Whether it is the columns that run along memory.
  static bool is_turned(const Part& part) {
    return part.height > 1 && part.row_stride != 0 &&
           std::abs(part.row_stride) < std::abs(part.pixel_stride);
  }

  // Copies n pixels that lie `step` bytes apart.
  void read_run(const uint8_t* first, Index channel_stride, Index step, Index n,
                T* const* planes) const {
    if (step < 0) {
      read_run(first + (n - 1) * step, channel_stride, -step, n, planes);
      for (int c = 0; c < 3; ++c) kernels_.moves_of(kSize).reverse(planes[c], n);
      return;
    }
    split_channels(first, channel_stride, step, n, planes);
    if constexpr (kSize == 1) {
      if (frame_.blend) blend(first, channel_stride, step, n, planes);
    }
  }

  void split_channels(const uint8_t* first, Index channel_stride, Index step, Index n,
                      T* const* planes) const {
    if constexpr (kSize == 1) {
      if ((step == 3 || step == 4) && std::abs(channel_stride) == 1) {
        if (channel_stride == 1) {
          return kernels_.deinterleave(first, static_cast<int>(step), n, planes);
        }
        uint8_t* const reversed[3] = {planes[2], planes[1], planes[0]};
        return kernels_.deinterleave(first - 2, static_cast<int>(step), n, reversed);
      }
    }
    for (int c = 0; c < 3; ++c) {
      const uint8_t* in = first + c * channel_stride;
      T* const plane = planes[c];
      if (step == kSize) {
        std::memcpy(plane, in, n * kSize);
      } else {
        for (Index x = 0; x < n; ++x) std::memcpy(plane + x, in + x * step, kSize);
      }
    }
  }

  void blend(const uint8_t* first, Index channel_stride, Index step, Index n,
             uint8_t* const* planes) const {
    if (step == 4 && channel_stride == 1 && kernels_.opaque(first, n)) return;
    const uint8_t *const alphas = first + 3 * channel_stride, *const table = frame_.blend;
    uint8_t* const out[3] = {planes[0], planes[1], planes[2]};
    for (Index x = 0; x < n; ++x) {
      const int alpha = alphas[x * step];
      if (alpha == 255) continue;
      for (uint8_t* plane : out) plane[x] = table[256 * alpha + plane[x]];
    }
  }

  // Reads a short run of every column, and turns them, tile by tile, into rows that stay in cache.
  void turn_rows_from(Index y) {
    const Part& first_part = part_at(y);
    tile_top_ = y, tile_stop_ = std::min(y + kTileRows, first_part.top + first_part.height);
    const Index rows = tile_stop_ - y;
    alignas(64) T tiles[3][kTurnLines * kTileRows] = {};
    for (const Part& part : frame_.parts) {
      if (!holds(part, y)) continue;
      // A whole tile that runs backwards is read forwards, and written from the bottom up.
      const bool backwards = rows == kTileRows && part.row_stride < 0;
      const bool whole_lines =
          rows == kTileRows && std::abs(part.row_stride) == kSize && !frame_.blend;
      for (Index left = 0; left < part.width; left += kTurnLines) {
        const Index lines = std::min(kTurnLines, part.width - left);
        for (Index i = 0; i < lines; ++i) {
          const uint8_t* const run =
              row_of(part, backwards ? y + rows - 1 : y) + (left + i) * part.pixel_stride;
          prefetch_run(part, reinterpret_cast<uintptr_t>(run) + kTurnLines * part.pixel_stride);
          T* const planes[3] = {tiles[0] + i * kTileRows, tiles[1] + i * kTileRows,
                                tiles[2] + i * kTileRows};
          if (whole_lines) {
            for (int c = 0; c < 3; ++c)
              std::memcpy(planes[c], run + c * part.channel_stride, kTurnBytes);
          } else {
            read_run(run, part.channel_stride, backwards ? -part.row_stride : part.row_stride, rows,
                     planes);
          }
        }
        for (int c = 0; c < 3; ++c) {
          T* const first =
              turned_rows_[c * kTileRows + (backwards ? rows - 1 : 0)] + part.left + left;
          kernels_.moves_of(kSize).turn(tiles[c], first,
                                        (backwards ? -1 : 1) * turned_rows_.stride());
        }
      }
    }
  }

  // Runs lie a whole stored line apart, which is further than the processor looks ahead by itself.
  static void prefetch_run(const Part& part, uintptr_t run) {
    const Index bytes = std::min<Index>(kTileRows * std::abs(part.row_stride), 4 * kTurnBytes);
    const int planes = std::abs(part.channel_stride) > kSize ? 3 : 1;
    for (int c = 0; c < planes; ++c) {
      for (Index i = 0; i <= bytes; i += 64) prefetch(run + c * part.channel_stride + i);
    }
  }

  const Kernels& kernels_;
  const Frame& frame_;
  const bool turned_;
  Lines<T> turned_rows_;
  Index tile_top_ = 0, tile_stop_ = 0;
};

}  // namespace fastpatch
