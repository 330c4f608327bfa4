// Resizes a band into the cache, then writes it out patch by patch.
#include "driver.h"

#include <algorithm>
#include <cstring>
#include <optional>
#include <utility>

#include "finisher.h"
#include "next_lines.h"
#include "resizer.h"
#include "scratch.h"
#include "writer.h"

namespace fastpatch {
namespace {

bool is_identity(const Taps& taps) {
  bool same = taps.inputs == taps.outputs && taps.width == 1;
  for (Index i = 0; same && i < taps.outputs; ++i) {
    same = taps.start[i] == i && (taps.weight.empty() ? taps.float_weight[i] == 1
                                                      : taps.weight[i] == 1 << taps.precision);
  }
  return same;
}

// Each copy overshoots to 16 elements, and the next one covers that up.
template <int Side, class T>
void gather_square(const T* in, Index stride, T* out) {
  for (int y = 0; y < Side; ++y) std::memcpy(out + y * Side, in + y * stride, 16 * sizeof(T));
}

// Packs a patch's rows together, with the published sizes unrolled.
template <class T>
void gather(const T* in, Index stride, Index side, T* out) {
  if (side == 16) return gather_square<16>(in, stride, out);
  if (side == 14) return gather_square<14>(in, stride, out);
  for (Index y = 0; y < side; ++y) {
    for (Index x = 0; x < side; x += 16) {
      std::memcpy(out + y * side + x, in + y * stride + x, 16 * sizeof(T));
    }
  }
}

template <class In, class T>
class Bands {
 public:
  explicit Bands(const BandJob& job)
      : job_(job),
        kernels_(*job.resize.kernels),
        frames_(static_cast<Index>(job.frames.size())),
        block_(job.patch * job.merge),
        area_(job.patch * job.patch),
        patch_bytes_(3 * job.temporal * area_ * bytes_of(job.element)),
        patches_(job.merge * job.canvas_width / job.patch),
        element_bytes_(bytes_of(job.element)),
        patch_(3, frames_ * area_),
        planes_(3, job.channels_last ? area_ * element_bytes_ : 0),
        sources_(frames_),
        next_sources_(frames_),
        writer_(kernels_, job.streaming, patch_bytes_, job.out,
                patch_bytes_ * patches_ * (job.stop_band - job.first_band)),
        finishers_{finisher(0), finisher(1), finisher(2)} {
    streams_planes_ = job.streaming && kernels_.stream && job.element == Element::f32 &&
                      !job.channels_last && area_ % 4 == 0 &&
                      reinterpret_cast<uintptr_t>(job.out) % 16 == 0;
    streams_squares_ = job.streaming && kernels_.stream && !job.channels_last &&
                       job.patch == kSquare && reinterpret_cast<uintptr_t>(job.out) % 64 == 0 &&
                       std::all_of(finishers_, finishers_ + 3, [](const Finisher& finisher) {
                         return finisher.streams_squares();
                       });
    overlaps_ = streams_squares_ || (streams_planes_ && finishers_[0].has_formula());
    for (const Frame& frame : job.frames) resizers_.emplace_back(job.resize, frame, backlog_);
  }

  void run() {
    for (Index band = job_.first_band; band < job_.stop_band; ++band) {
      for (Index f = 0; f < frames_; ++f) {
        if (!borrow(band, f)) fill(band, f);
      }
      backlog_.finish();
      sources_.swap(next_sources_);
      plan_prefetch(band + 1);
      at_ = {};
      if (streams_squares_) at_.out = writer_.claim(patches_ * patch_bytes_);
      backlog_.add(streams_squares_ || streams_planes_ ? channel_pieces() : patches_);
      if (!overlaps_) backlog_.finish();
    }
    backlog_.finish();
    writer_.finish();
  }

 private:
  static constexpr Index kSize = sizeof(T), kMostPrefetched = 256 << 10;
  // How far prefetching leads, where the next band is read while this one is written.
  static constexpr Index kRowsAhead = 6;

  // The next piece of the band: a patch, a channel of a streamed one, or a block's squares.
  struct Cursor {
    Index block_left, y, x, frame;
    int channel;
    uint8_t* out;
  };

  Finisher finisher(int c) const { return {kernels_, job_, kSize == 4, c, area_}; }

  // How many times in a band one channel is written.
  Index channel_pieces() const {
    return 3 * (streams_squares_ ? frames_ * patches_ / job_.merge : patches_);
  }

  // One frame's band.
  struct Planes {
    const T* first[3];
    Index stride;
    bool borrowed;
  };

  // Planes that need no resizing are read where they lie.
  bool borrow(Index band, Index f) {
    const Frame& frame = job_.frames[f];
    const Index top = band * block_, reach = frame.width + (job_.patch % 16 ? 16 : 0);
    if (frame.parts.size() > 1 || frame.width < job_.canvas_width || frame.height < top + block_ ||
        !resizers_[f].find_in_place(top, top + block_ - 1, reach, next_sources_[f].first)) {
      return false;
    }
    next_sources_[f].stride = frame.parts[0].row_stride / kSize, next_sources_[f].borrowed = true;
    return true;
  }

  void fill(Index band, Index f) {
    if (!band_.stride()) band_ = {(overlaps_ ? 2 : 1) * 3 * frames_ * block_, job_.canvas_width};
    const Index slot = overlaps_ && band % 2 ? frames_ + f : f;
    const auto line = [&](int c, Index y) { return band_[(3 * slot + c) * block_ + y]; };
    const Index height = job_.resize.height(job_.frames[0]);
    const Index width = job_.resize.width(job_.frames[0]);
    for (Index y = 0; y < block_; ++y) {
      T* const planes[3] = {line(0, y), line(1, y), line(2, y)};
      const Index filled = band * block_ + y < height ? width : 0;
      if (filled) resizers_[f].write_row(band * block_ + y, planes);
      if (filled < job_.canvas_width) {
        for (T* plane : planes) std::fill(plane + filled, plane + job_.canvas_width, T{});
      }
      backlog_.advance(width);
    }
    next_sources_[f] = {{line(0, 0), line(1, 0), line(2, 0)}, band_.stride(), false};
  }

  // A horizontal pass prefetches its own rows. Without one, writing a band prefetches the next.
  void plan_prefetch(Index band) {
    const Resize& resize = job_.resize;
    const Frame& frame = job_.frames[0];
    const Index top = band * block_;
    next_.reset();
    if (band == job_.stop_band || top >= resize.height(frame) || sources_[0].borrowed ||
        (resize.horizontal && !resize.horizontal->identity)) {
      return;
    }
    const Index first =
        (resize.vertical ? resize.vertical->taps.start[top] : top) + (overlaps_ ? kRowsAhead : 0);
    const Index bytes = resizers_[0].reader().ahead(first, 1).bytes;
    const Index rows =
        overlaps_ ? block_ : std::min(block_, kMostPrefetched / (3 * frames_ * bytes + 1) + 1);
    next_rows_.clear();
    for (const auto& resizer : resizers_) {
      for (Index y = first; y < first + rows; ++y) {
        const Ahead ahead = resizer.reader().ahead(y, 1);
        next_rows_.insert(next_rows_.end(), ahead.line, ahead.line + ahead.count);
      }
    }
    next_.emplace(next_rows_.data(), static_cast<Index>(next_rows_.size()), bytes,
                  channel_pieces());
  }

  void write_piece() {
    if (streams_squares_) return stream_squares();
    if (!streams_planes_) {
      write_patch(at_.y, at_.block_left + at_.x);
    } else {
      stream_channel(at_.channel, at_.y, at_.block_left + at_.x);
      if (++at_.channel < 3) return;
      at_.channel = 0;
    }
    if ((at_.x += job_.patch) < block_) return;
    at_.x = 0;
    if ((at_.y += job_.patch) < block_) return;
    at_.y = 0, at_.block_left += block_;
  }

  // Works each plane out on its way to memory, which is the slower of the two.
  void stream_channel(int c, Index y, Index x) {
    if (c == 0) gather_frames(0, y, x, patch_[0]), at_.out = writer_.claim(patch_bytes_);
    if (next_) next_->step();
    if (c < 2) gather_frames(c + 1, y, x, patch_[c + 1]);
    for (Index f = 0; f < frames_; ++f) {
      const Index copies = f + 1 < frames_ ? 1 : job_.temporal - f;
      finishers_[c].stream(patch_[c] + f * area_, area_, copies, at_.out);
      at_.out += copies * area_ * element_bytes_;
    }
  }

  // Where a patch's rows fill cache lines, they need no gathering. Pieces then go along a strip of
  // one plane, because memory is quickest to read as a single run.
  void stream_squares() {
    const Index f = at_.frame, left = at_.block_left;
    const Planes& source = sources_[f];
    const T* const in = source.first[at_.channel] + at_.y * source.stride + left;
    Square square{source.stride, f + 1 < frames_ ? 1 : job_.temporal - f,
                  at_.out + (left + at_.y) / kSquare * job_.merge * patch_bytes_ +
                      (at_.channel * job_.temporal + f) * area_ * element_bytes_,
                  0};
    if (next_) next_->step();
    for (Index x = 0; x < block_; x += kSquare, square.out += patch_bytes_) {
      if (source.borrowed) square.ahead = in_next_strip((left + x) * kSquare);
      finishers_[at_.channel].stream(in + x, square);
    }
    if ((at_.block_left += block_) < job_.canvas_width) return;
    at_.block_left = 0;
    to_next_strip(at_);
  }

  void to_next_strip(Cursor& cursor) const {
    if (++cursor.frame < frames_) return;
    cursor.frame = 0;
    if (++cursor.channel < 3) return;
    cursor.channel = 0, cursor.y += job_.patch;
  }

  uintptr_t in_next_strip(Index element) const {
    Cursor next = at_;
    to_next_strip(next);
    const Planes& source = sources_[next.frame];
    const Index y = next.y + element / job_.canvas_width, x = element % job_.canvas_width;
    return reinterpret_cast<uintptr_t>(source.first[next.channel]) +
           (y * source.stride + x) * kSize;
  }

  void gather_frames(int c, Index y, Index x, T* out) const {
    for (Index f = 0; f < frames_; ++f) {
      const Planes& source = sources_[f];
      const T* const first = source.first[c] + y * source.stride + x;
      gather(first, source.stride, job_.patch, out + f * area_);
      if (source.borrowed) prefetch_after(first, x, source.stride);
    }
  }

  // A band has more rows than the processor follows by itself. After their ends comes the next
  // band.
  void prefetch_after(const T* patch, Index x, Index stride) const {
    constexpr Index kAhead = 128 / kSize;
    const Index ahead =
        kAhead + (x + kAhead < job_.canvas_width ? 0 : block_ * stride - job_.canvas_width);
    for (Index y = 0; y < job_.patch; ++y)
      prefetch(reinterpret_cast<uintptr_t>(patch) + (y * stride + ahead) * kSize);
  }

  void write_patch(Index y, Index x) {
    const Index area_bytes = area_ * element_bytes_;
    uint8_t* const patch = writer_.next_piece();
    uint8_t* const first_plane = job_.channels_last ? planes_[0] : patch;
    const Index plane_stride = job_.channels_last ? planes_.stride() : job_.temporal * area_bytes;
    const bool unchanged = job_.element == Element::u8;
    for (int c = 0; c < 3; ++c) {
      if (next_) next_->step();
      gather_frames(c, y, x,
                    unchanged ? reinterpret_cast<T*>(first_plane + c * plane_stride) : patch_[c]);
    }
    for (int c = 0; c < 3; ++c) {
      uint8_t* const plane = first_plane + c * plane_stride;
      if (!unchanged) finishers_[c].write(patch_[c], frames_ * area_, plane);
      for (Index t = frames_; t < job_.temporal; ++t) {
        std::memcpy(plane + t * area_bytes, plane + (t - 1) * area_bytes, area_bytes);
      }
    }
    if (job_.channels_last) {
      kernels_.moves_of(element_bytes_)
          .interleave(first_plane, plane_stride / element_bytes_, area_, patch);
    }
    writer_.commit(patch_bytes_);
  }

  const BandJob& job_;
  const Kernels& kernels_;
  const Index frames_, block_, area_, patch_bytes_;
  const Index patches_;  // in a band
  const int element_bytes_;
  Lines<T> band_, patch_;
  Lines<uint8_t> planes_;
  std::vector<Planes> sources_, next_sources_;  // of the bands being written and resized
  std::vector<uintptr_t> next_rows_;
  std::optional<NextLines> next_;
  Writer writer_;
  const Finisher finishers_[3];
  bool streams_planes_, streams_squares_, overlaps_;
  Cursor at_{};
  Backlog backlog_{[](void* self) { static_cast<Bands*>(self)->write_piece(); }, this};
  std::vector<Resizer<In, T>> resizers_;
};

template <class In, class T>
void write_rows(const RowJob& job) {
  const Kernels& kernels = *job.resize.kernels;
  const Index width = job.resize.width(job.frame);
  Backlog nothing;
  Resizer<In, T> resizer(job.resize, job.frame, nothing);
  const Lines<T> row(3, width);
  const Index row_bytes = 4 * width;
  const auto offsets =
      reinterpret_cast<uintptr_t>(job.out) | job.channel_stride | job.row_stride | row_bytes;
  const bool streams = sizeof(T) == 4 && job.streaming && kernels.stream && offsets % 16 == 0;
  const Lines<float> rounded(streams, width);
  T* const planes[3] = {row[0], row[1], row[2]};
  for (Index y = job.first_row; y < job.stop_row; ++y) {
    resizer.write_row(y, planes);
    uint8_t* const out = job.out + (y - job.first_row) * job.row_stride;
    if constexpr (sizeof(T) == 1) {
      kernels.pack_pixels(planes, width, out);
    } else {
      for (int c = 0; c < 3; ++c) {
        uint8_t* const line = out + c * job.channel_stride;
        kernels.round_to_levels(planes[c], width,
                                streams ? rounded[0] : reinterpret_cast<float*>(line));
        if (streams) kernels.stream(line, reinterpret_cast<uint8_t*>(rounded[0]), row_bytes);
      }
    }
  }
  if (streams) kernels.fence();
}

}  // namespace

Axis::Axis(Taps checked_taps, const Kernels* kernels)
    : taps(std::move(checked_taps)),
      arranged_for(kernels),
      blocks(kernels && !taps.weight.empty() ? kernels->arrange(taps) : Blocks{}),
      identity(is_identity(taps)),
      wide(!weights_within(taps, INT16_MIN, INT16_MAX)) {
  if (kernels || taps.weight.empty()) return;
  column_words.resize(taps.outputs * words_per_column());
  for (Index i = 0; i < taps.outputs; ++i) {
    for (Index k = 0; k < taps.count[i]; ++k) {
      int16_t* const word = &column_words[i * words_per_column() + 2 * k - k % 2];
      const int32_t weight = taps.weight[i * taps.width + k];
      word[0] = low_word(weight), word[2] = high_word(weight);
    }
  }
}

void run(const BandJob& job) {
  if (job.frames[0].floats) return Bands<float, float>(job).run();
  if (job.resize.widens()) return Bands<uint8_t, float>(job).run();
  Bands<uint8_t, uint8_t>(job).run();
}

void run(const RowJob& job) {
  if (job.frame.floats) return write_rows<float, float>(job);
  if (job.resize.widens()) return write_rows<uint8_t, float>(job);
  write_rows<uint8_t, uint8_t>(job);
}

}  // namespace fastpatch
