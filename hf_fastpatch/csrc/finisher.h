// Turns one channel's resized pixels into output elements.
#pragma once

#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>
#include <optional>

#include "driver.h"
#include "scratch.h"

namespace fastpatch {

// Arithmetic beats a look-up. Most tables hold (x - mean) / deviation, so this reads those two off
// the table, and keeps a formula only if the kernel then gives every entry to the bit.
inline std::optional<Formula> formula_for(const Kernels& kernels, const uint8_t* elements) {
  float table[256], given[256];
  std::memcpy(table, elements, sizeof table);
  uint8_t keys[256 + kSlack] = {};
  std::iota(keys, keys + 256, uint8_t{0});
  int smallest = 0;
  for (int x = 0; x < 256; ++x) {
    if (std::fabs(table[x]) < std::fabs(table[smallest])) smallest = x;
  }
  const float estimate = 255 / (table[255] - table[0]);
  for (int ulps : {0, 1, -1, 2, -2, 3, -3}) {
    const float deviation = estimate + ulps * (std::nextafter(estimate, 2 * estimate) - estimate);
    const float high = 1 / deviation;
    const Formula formula{smallest - table[smallest] * deviation, high,
                          std::fma(-high, deviation, 1.f) / deviation};
    kernels.evaluate(keys, 256, formula, reinterpret_cast<uint8_t*>(given), false);
    if (std::memcmp(given, table, sizeof table) == 0) return formula;
  }
  return std::nullopt;
}

class Finisher {
 public:
  // `streamed` is the most values that one call of `stream` is given.
  Finisher(const Kernels& kernels, const Output& output, bool floats, int channel,
           Index streamed = 0)
      : kernels_(kernels), element_(output.element), floats_(floats), plane_(1, 4 * streamed) {
    const auto* const values = static_cast<const uint8_t*>(output.values);
    if (floats_) {
      std::memcpy(&affine_, values + channel * sizeof affine_, sizeof affine_);
    } else if (element_ != Element::u8) {
      read_table(values + channel * 256 * bytes_of(element_));
    }
  }

  // A look-up keeps the processor so busy that it leaves no waiting for other work to fill.
  bool has_formula() const { return formula_.has_value(); }

  void write(const float* in, Index n, uint8_t* out, bool streaming = false) const {
    kernels_.float_finish(in, n, affine_, element_, out, streaming);
  }

  void write(const uint8_t* in, Index n, uint8_t* out, bool streaming = false) const {
    if (element_ == Element::u8) return static_cast<void>(std::memcpy(out, in, n));
    if (formula_) return kernels_.evaluate(in, n, *formula_, out, streaming);
    kernels_.look_up(in, n, table_, bytes_of(element_), out);
  }

  // Writes a plane of float32 past the caches, several times in a row.
  template <class T>
  void stream(const T* in, Index n, Index copies, uint8_t* out) const {
    if constexpr (sizeof(T) == 1) {
      if (formula_ && n == kShortArea && copies == 2)
        return kernels_.evaluate_twice(in, *formula_, out);
    }
    const bool staged = !floats_ && !formula_;
    if (staged) write(in, n, plane_[0]);
    for (Index copy = 0; copy < copies; ++copy, out += 4 * n) {
      staged ? kernels_.stream(out, plane_[0], 4 * n) : write(in, n, out, true);
    }
  }

  bool streams_floats() const { return (floats_ && element_ == Element::f32) || formula_; }
  bool streams_squares() const { return streams_floats() || element_ == Element::u8; }
  void stream(const float* in, const Square& square) const {
    kernels_.finish_square(in, affine_, square);
  }
  void stream(const uint8_t* in, const Square& square) const {
    formula_ ? kernels_.evaluate_square(in, *formula_, square) : kernels_.copy_square(in, square);
  }

 private:
  void read_table(const uint8_t* elements) {
    if (element_ == Element::f32 && kernels_.evaluate) formula_ = formula_for(kernels_, elements);
    if (formula_) return;
    const int bytes = bytes_of(element_);
    std::memcpy(table_.elements, elements, 256 * bytes);
    for (int b = 0; b < bytes; ++b) {
      for (int key = 0; key < 256; ++key) table_.planes[b][key] = elements[key * bytes + b];
    }
  }

  const Kernels& kernels_;
  const Element element_;
  const bool floats_;
  const Lines<uint8_t> plane_;
  Affine affine_;
  std::optional<Formula> formula_;
  ValueTable table_;
};

}  // namespace fastpatch
