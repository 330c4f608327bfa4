// Plain C++: the statement of the arithmetic, and the path for any other processor.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "kernels.h"
#include "next_lines.h"
#include "platform.h"

namespace fastpatch {
namespace {

uint32_t bits_of(float value) {
  uint32_t bits;
  std::memcpy(&bits, &value, 4);
  return bits;
}

// Drops `shift` low bits, rounding to nearest even.
uint32_t round_off(uint32_t bits, int shift) {
  return (bits + (1u << (shift - 1)) - 1 + ((bits >> shift) & 1)) >> shift;
}

struct Floats {
  using Vector = float;
  static constexpr int kLanes = 1;
  static constexpr bool kStreams = false;
  static float load(const float* in) { return *in; }
  static void store(float* out, float value) { *out = value; }
  static float load_bytes(const uint8_t* in) { return *in; }
  static float byte_of(float value, int k) {
    return static_cast<float>(bits_of(value) >> 8 * k & 255);
  }
  static float all(float value) { return value; }
  static float add(float a, float b) { return a + b; }
  static float sub(float a, float b) { return a - b; }
  static float mul(float a, float b) { return a * b; }
  static float div(float a, float b) { return a / b; }
  static float fma(float a, float b, float c) { return std::fma(a, b, c); }
  static void transpose(float*) {}

  static void store_f16(uint8_t* out, float value) {
    const float size = std::fabs(value);
    uint32_t bits = std::isnan(value) ? 0x7E00 : 0x7C00;
    if (size < 0x1p-14f) {
      bits = static_cast<uint32_t>(std::nearbyint(size * 0x1p24f));
    } else if (size < 65536.f) {
      bits = round_off(bits_of(size) - (112u << 23), 13);
    }
    const auto half = static_cast<uint16_t>(bits | (bits_of(value) >> 16 & 0x8000));
    std::memcpy(out, &half, 2);
  }

  static void store_bf16(uint8_t* out, float value) {
    const auto half =
        static_cast<uint16_t>(std::isnan(value) ? 0xFFFF : round_off(bits_of(value), 16));
    std::memcpy(out, &half, 2);
  }
};

#include "generic_loops.h"

// Sums are unsigned so that they wrap as the vector units do.
uint8_t to_pixel(uint32_t sum, int precision) {
  const int32_t value = static_cast<int32_t>(sum + (1u << (precision - 1))) >> precision;
  return static_cast<uint8_t>(std::clamp(value, 0, 255));
}

Blocks arrange(const Taps& taps) {
  Blocks blocks;
  blocks.reach = taps.inputs;
  return blocks;
}

void deinterleave(const uint8_t* pixels, int pixel_bytes, Index n, uint8_t* const* planes) {
  deinterleave_tail(pixels, pixel_bytes, 0, n, planes);
}

void four_lines(const Taps& taps, const uint8_t* const* in, uint8_t* const* out) {
  for (Index i = 0; i < taps.outputs; ++i) {
    const int32_t* weights = &taps.weight[i * taps.width];
    const Index start = taps.start[i], count = taps.count[i];
    uint32_t sums[4] = {};
    for (Index k = 0; k < count; ++k) {
      for (int r = 0; r < 4; ++r) sums[r] += static_cast<uint32_t>(weights[k]) * in[r][start + k];
    }
    for (int r = 0; r < 4; ++r) out[r][i] = to_pixel(sums[r], taps.precision);
  }
}

void horizontal(const Taps& taps, const Blocks&, const uint8_t* const* in, const BytePass& pass) {
  for (int r = 0; r < kLines; r += 4) four_lines(taps, in + r, pass.out + r);
}

void vertical(const Column& column, Index n, uint8_t* out) {
  const int precision = column.precision;
  for (Index x = 0; x < n; x += 32) {
    uint32_t sums[32] = {};
    for (Index k = 0; k < 2 * column.pairs; ++k) {
      const auto weight = static_cast<uint32_t>(column.word(k, 0) + 65536 * column.word(k, 1));
      for (int j = 0; j < 32; ++j) sums[j] += weight * column.rows[k][x + j];
    }
    for (int j = 0; j < 32; ++j) out[x + j] = to_pixel(sums[j], precision);
  }
}

Kernels own_kernels() {
  Kernels kernels = generic_kernels("scalar");
  kernels.arrange = arrange;
  kernels.deinterleave = deinterleave;
  kernels.horizontal = horizontal;
  kernels.vertical = vertical;
  return kernels;
}

}  // namespace

const Kernels* scalar_kernels() {
  static const Kernels kernels = own_kernels();
  return &kernels;
}

}  // namespace fastpatch
