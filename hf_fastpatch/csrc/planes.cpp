// Resizes a few rows into the cache, then writes them out to the three planes of a canvas.
#include <algorithm>
#include <cstring>

#include "driver.h"
#include "finisher.h"
#include "resizer.h"
#include "scratch.h"
#include "writer.h"

namespace fastpatch {
namespace {

template <class In, class T>
class Planes {
 public:
  explicit Planes(const PlaneJob& job)
      : job_(job),
        kernels_(*job.resize.kernels),
        height_(job.resize.height(job.frame)),
        width_(job.resize.width(job.frame)),
        element_bytes_(bytes_of(job.element)),
        overlaps_(job.streaming && kernels_.stream && sizeof(T) == 1 && job.resize.horizontal &&
                  !job.resize.horizontal->identity),
        band_rows_(overlaps_ ? kOverlappedRows : 1),
        pieces_per_row_((job.canvas_width * element_bytes_ + kPieceBytes - 1) / kPieceBytes),
        band_(2 * 3 * band_rows_, width_),
        writers_{writer(0), writer(1), writer(2)},
        finishers_{finisher(0), finisher(1), finisher(2)},
        resizer_(job.resize, job.frame, backlog_) {}

  void run() {
    for (Index top = job_.first_row; top < job_.stop_row; top += band_rows_) {
      const Index stop = std::min(top + band_rows_, job_.stop_row);
      for (Index y = top; y < std::min(stop, height_); ++y) {
        T* const planes[3] = {line(0, y), line(1, y), line(2, y)};
        // A tile's rows are short and far apart, so the processor does not follow them by itself.
        if (!job_.resize.horizontal) resizer_.reader().prefetch_row(y + kRowsAhead);
        borrows_ = resizer_.find_in_place(y, y, width_ + kSlack, borrowed_);
        if (!borrows_) resizer_.write_row(y, planes);
      }
      backlog_.finish();
      at_ = {top, stop, 0, top, 0};
      backlog_.add(3 * (stop - top) * pieces_per_row_);
      if (!overlaps_) backlog_.finish();
    }
    backlog_.finish();
    for (Writer& writer : writers_) writer.finish();
  }

 private:
  static constexpr Index kOverlappedRows = 16, kPieceBytes = 2048, kRowsAhead = 4;

  // The next piece of the band from `top` to `stop`.
  struct Cursor {
    Index top, stop;
    int channel;
    Index y, x;
  };

  Writer writer(int c) const {
    const Index row_bytes = job_.canvas_width * element_bytes_;
    return {kernels_, job_.streaming, kPieceBytes,
            job_.out + (c * job_.canvas_height + job_.first_row) * row_bytes,
            (job_.stop_row - job_.first_row) * row_bytes};
  }

  Finisher finisher(int c) const { return {kernels_, job_, sizeof(T) == 4, c}; }

  // There is room for two bands: one is written while the next is resized.
  T* line(int c, Index y) const { return band_[3 * (y & (2 * band_rows_ - 1)) + c]; }

  void write_piece() {
    const int c = at_.channel;
    const Index n = std::min(kPieceBytes / element_bytes_, job_.canvas_width - at_.x);
    const Index filled = at_.y < height_ ? std::clamp<Index>(width_ - at_.x, 0, n) : 0;
    const T* const in = (borrows_ ? borrowed_[c] : line(c, at_.y)) + at_.x;
    if (filled == n && finishers_[c].streams_floats() &&
        writers_[c].can_claim(n * element_bytes_)) {
      finishers_[c].write(in, n, writers_[c].claim(n * element_bytes_), true);
    } else {
      uint8_t* const out = writers_[c].next_piece();
      if (filled) finishers_[c].write(in, filled, out);
      if (filled < n) std::memset(out + filled * element_bytes_, 0, (n - filled) * element_bytes_);
      writers_[c].commit(n * element_bytes_);
    }
    if ((at_.x += n) < job_.canvas_width) return;
    at_.x = 0;
    if (++at_.y < at_.stop) return;
    at_.y = at_.top, ++at_.channel;
  }

  const PlaneJob& job_;
  const Kernels& kernels_;
  const Index height_, width_, element_bytes_;
  const bool overlaps_;
  const Index band_rows_;  // a power of two
  const Index pieces_per_row_;
  Lines<T> band_;
  Writer writers_[3];
  const Finisher finishers_[3];
  // A row that needs no resizing is read where it lies. A band is then that one row.
  const T* borrowed_[3];
  bool borrows_ = false;
  Cursor at_{};
  Backlog backlog_{[](void* self) { static_cast<Planes*>(self)->write_piece(); }, this};
  Resizer<In, T> resizer_;
};

}  // namespace

void run(const PlaneJob& job) {
  if (job.frame.floats) return Planes<float, float>(job).run();
  if (job.resize.widens()) return Planes<uint8_t, float>(job).run();
  Planes<uint8_t, uint8_t>(job).run();
}

}  // namespace fastpatch
