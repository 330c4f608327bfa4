// Resizes a band into the cache, then writes it out patch by patch.
#include "driver.h"

#include <algorithm>
#include <cstring>

#include "resizer.h"
#include "scratch.h"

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

// Takes one patch at a time. Kernels overshoot, so a patch goes straight to the output only where
// later ones will cover that up. Otherwise, and for streaming stores, which need whole cache lines,
// it passes through L1.
class Writer {
 public:
  Writer(const Job& job, Index patch_bytes, Index patches)
      : kernels_(*job.kernels),
        streaming_(job.streaming && kernels_.stream),
        patch_bytes_(patch_bytes),
        buffer_(1, patch_bytes + 64),
        out_(job.out),
        end_(job.out + patch_bytes * patches) {}

  uint8_t* next_patch() const { return direct() ? out_ : buffer_[0] + held_; }

  void commit() {
    Index done = patch_bytes_;
    if (streaming_) {
      held_ += patch_bytes_;
      const Index head = std::min<Index>(held_, (0 - reinterpret_cast<uintptr_t>(out_)) % 64);
      if (head) std::memcpy(out_, buffer_[0], head);
      done = head + (held_ - head) / 64 * 64;
      kernels_.stream(out_ + head, buffer_[0] + head, done - head);
      held_ -= done;
      if (held_) std::memmove(buffer_[0], buffer_[0] + done, 64);
    } else if (!direct()) {
      std::memcpy(out_, buffer_[0], done);
    }
    out_ += done;
  }

  void finish() {
    std::memcpy(out_, buffer_[0], held_);
    if (streaming_) kernels_.fence();
  }

 private:
  bool direct() const { return !streaming_ && end_ - out_ >= patch_bytes_ + kSlack; }

  const Kernels& kernels_;
  const bool streaming_;
  const Index patch_bytes_;
  Lines<uint8_t> buffer_;
  uint8_t* out_;
  const uint8_t* const end_;
  Index held_ = 0;
};

// Each copy overshoots to 16 elements, and the next one covers that up.
template <int Side, class T>
void gather_square(const T* in, Index stride, T* out) {
  for (int y = 0; y < Side; ++y) std::memcpy(out + y * Side, in + y * stride, 16 * sizeof(T));
}

// Packs a patch's rows together, with the published sizes unrolled.
template <class T>
void gather(const T* in, Index stride, Index height, Index width, T* out) {
  if (height == 16 && width == 16) return gather_square<16>(in, stride, out);
  if (height == 14 && width == 14) return gather_square<14>(in, stride, out);
  for (Index y = 0; y < height; ++y)
    std::memcpy(out + y * width, in + y * stride, width * sizeof(T));
}

void fill_tables(const Job& job, ValueTable* tables) {
  const int bytes = bytes_of(job.element);
  for (int c = 0; c < 3; ++c) {
    ValueTable& table = tables[c];
    std::memcpy(table.elements, static_cast<const uint8_t*>(job.values) + c * 256 * bytes,
                256 * bytes);
    for (int b = 0; b < bytes; ++b) {
      for (int key = 0; key < 256; ++key) table.planes[b][key] = table.elements[key * bytes + b];
    }
  }
}

template <class T>
class Bands {
 public:
  explicit Bands(const Job& job)
      : job_(job),
        frames_(static_cast<Index>(job.frames.size())),
        height_(job.patch_height * job.merge),
        width_(job.horizontal ? job.horizontal->taps.outputs : job.frames[0].width),
        area_(job.patch_height * job.patch_width),
        area_bytes_(area_ * bytes_of(job.element)),
        band_(3 * frames_ * height_, width_),
        patch_(3, frames_ * area_),
        writer_(job, 3 * job.temporal * area_bytes_,
                (job.stop_band - job.first_band) * job.merge * (width_ / job.patch_width)) {
    if constexpr (sizeof(T) == 4) {
      std::memcpy(affine_, job.values, sizeof affine_);
    } else if (job.element != Element::u8) {
      fill_tables(job, tables_);
    }
    if (job.horizontal) {
      for (const Frame& frame : job.frames) resizers_.emplace_back(job, frame);
    }
  }

  void run() {
    const Index block_width = job_.patch_width * job_.merge;
    for (Index band = job_.first_band; band < job_.stop_band; ++band) {
      fill(band);
      for (Index left = 0; left < width_; left += block_width) {
        for (Index y = 0; y < height_; y += job_.patch_height) {
          for (Index x = left; x < left + block_width; x += job_.patch_width) write_patch(y, x);
        }
      }
    }
    writer_.finish();
  }

 private:
  T* line(Index c, Index f, Index y) const { return band_[(c * frames_ + f) * height_ + y]; }

  void fill(Index band) {
    for (Index f = 0; f < frames_; ++f) {
      for (Index y = 0; y < height_; ++y) {
        T* const planes[3] = {line(0, f, y), line(1, f, y), line(2, f, y)};
        if (job_.horizontal) {
          resizers_[f].write_row(band * height_ + y, planes);
        } else {
          read_row(*job_.kernels, job_.frames[f], band * height_ + y, planes);
        }
      }
    }
  }

  void write_patch(Index y, Index x) {
    const Kernels& kernels = *job_.kernels;
    uint8_t* out = writer_.next_patch();
    const bool unchanged = job_.element == Element::u8;
    for (int c = 0; c < 3; ++c) {
      T* const packed =
          unchanged ? reinterpret_cast<T*>(out + c * job_.temporal * area_) : patch_[c];
      for (Index f = 0; f < frames_; ++f) {
        gather(line(c, f, y) + x, band_.stride(), job_.patch_height, job_.patch_width,
               packed + f * area_);
      }
    }
    for (int c = 0; c < 3; ++c) {
      if constexpr (sizeof(T) == 4) {
        kernels.float_finish(patch_[c], frames_ * area_, affine_[c], job_.element, out);
      } else if (!unchanged) {
        kernels.look_up(patch_[c], frames_ * area_, tables_[c], bytes_of(job_.element), out);
      }
      out += frames_ * area_bytes_;
      for (Index t = frames_; t < job_.temporal; ++t, out += area_bytes_) {
        std::memcpy(out, out - area_bytes_, area_bytes_);
      }
    }
    writer_.commit();
  }

  const Job& job_;
  const Index frames_, height_, width_, area_, area_bytes_;
  Lines<T> band_, patch_;
  Writer writer_;
  std::vector<Resizer<T>> resizers_;
  ValueTable tables_[3];
  Affine affine_[3];
};

}  // namespace

Axis::Axis(Taps checked_taps, const Kernels* kernels)
    : taps(std::move(checked_taps)),
      arranged_for(kernels),
      blocks(kernels && !taps.weight.empty() ? kernels->arrange(taps) : Blocks{}),
      identity(is_identity(taps)),
      wide(!weights_within(taps, INT16_MIN, INT16_MAX)) {}

void run(const Job& job) {
  if (job.float_input) return Bands<float>(job).run();
  Bands<uint8_t>(job).run();
}

}  // namespace fastpatch
