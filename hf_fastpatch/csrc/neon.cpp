// NEON as every 64-bit Arm processor has it, without the optional dot products.
#include <cstring>

#include "kernels.h"
#include "next_lines.h"
#include "platform.h"

#ifdef FASTPATCH_ARM
#include <arm_neon.h>
#endif

namespace fastpatch {

#ifdef FASTPATCH_ARM
namespace {

struct Floats {
  using Vector = float32x4_t;
  static constexpr int kLanes = 4;
  static constexpr bool kStreams = false;
  static Vector load(const float* in) { return vld1q_f32(in); }
  static void store(float* out, Vector v) { vst1q_f32(out, v); }
  static Vector load_bytes(const uint8_t* in) {
    return vcvtq_f32_u32(vmovl_u16(vget_low_u16(vmovl_u8(vld1_u8(in)))));
  }
  static float32x4_t byte_of(float32x4_t v, int k) {
    const uint32x4_t shifted = vshlq_u32(vreinterpretq_u32_f32(v), vdupq_n_s32(-8 * k));
    return vcvtq_f32_u32(vandq_u32(shifted, vdupq_n_u32(255)));
  }
  static Vector all(float value) { return vdupq_n_f32(value); }
  static Vector add(Vector a, Vector b) { return vaddq_f32(a, b); }
  static Vector sub(Vector a, Vector b) { return vsubq_f32(a, b); }
  static Vector mul(Vector a, Vector b) { return vmulq_f32(a, b); }
  static Vector div(Vector a, Vector b) { return vdivq_f32(a, b); }
  static Vector fma(Vector a, Vector b, Vector c) { return vfmaq_f32(c, a, b); }

  static void transpose(Vector* rows) {
    const Vector a = vzip1q_f32(rows[0], rows[2]), b = vzip1q_f32(rows[1], rows[3]);
    const Vector c = vzip2q_f32(rows[0], rows[2]), d = vzip2q_f32(rows[1], rows[3]);
    rows[0] = vzip1q_f32(a, b), rows[1] = vzip2q_f32(a, b);
    rows[2] = vzip1q_f32(c, d), rows[3] = vzip2q_f32(c, d);
  }

  static void store_f16(uint8_t* out, Vector v) {
    vst1_u8(out, vreinterpret_u8_f16(vcvt_f16_f32(v)));
  }

  static void store_bf16(uint8_t* out, Vector v) {
    const uint32x4_t bits = vreinterpretq_u32_f32(v);
    const uint32x4_t odd = vandq_u32(vshrq_n_u32(bits, 16), vdupq_n_u32(1));
    const uint32x4_t rounded = vaddq_u32(bits, vaddq_u32(odd, vdupq_n_u32(0x7FFF)));
    vst1_u8(out, vreinterpret_u8_u16(vshrn_n_u32(vornq_u32(rounded, vceqq_f32(v, v)), 16)));
  }
};

#include "generic_loops.h"

void deinterleave(const uint8_t* pixels, int pixel_bytes, Index n, uint8_t* const* planes) {
  Index x = 0;
  // The last pixel goes to the tail: its fourth byte may lie outside the buffer.
  for (; x + 16 < n; x += 16) {
    if (pixel_bytes == 3) {
      const uint8x16x3_t channels = vld3q_u8(pixels + 3 * x);
      for (int c = 0; c < 3; ++c) vst1q_u8(planes[c] + x, channels.val[c]);
    } else {
      const uint8x16x4_t channels = vld4q_u8(pixels + 4 * x);
      for (int c = 0; c < 3; ++c) vst1q_u8(planes[c] + x, channels.val[c]);
    }
  }
  deinterleave_tail(pixels, pixel_bytes, x, n, planes);
}

// A negative rounding shift adds one half and shifts right.
uint8x16_t to_pixels(const int32x4_t* sums, int precision) {
  int16x4_t words[4];
  for (int j = 0; j < 4; ++j) words[j] = vqmovn_s32(vrshlq_s32(sums[j], vdupq_n_s32(-precision)));
  return vcombine_u8(vqmovun_s16(vcombine_s16(words[0], words[1])),
                     vqmovun_s16(vcombine_s16(words[2], words[3])));
}

Blocks arrange(const Taps& taps) { return arrange_blocks(taps, {4, 16, 1}); }

template <int Digits>
void four_lines(const Blocks& blocks, const uint8_t* const* in, uint8_t* const* out) {
  const Index steps = blocks.steps, split = blocks.split, per_block = 4 / split;
  const int16_t* weights = blocks.words[0];
  for (Index block = 0; block < blocks.count; ++block) {
    const uint8x16_t shuffle = vld1q_u8(blocks.shuffle[0] + 16 * block);
    int32x4_t low[Digits][4], high[Digits][4];
    for (int d = 0; d < Digits; ++d) {
      for (int r = 0; r < 4; ++r) low[d][r] = high[d][r] = vdupq_n_s32(0);
    }
    Index x = blocks.base[block];
    for (Index step = 0; step < steps; ++step, x += 2 * split, weights += 8 * Digits) {
      for (int r = 0; r < 4; ++r) {
        const int16x8_t words = vreinterpretq_s16_u8(vqtbl1q_u8(vld1q_u8(in[r] + x), shuffle));
        for (int d = 0; d < Digits; ++d) {
          const int16x8_t weight = vld1q_s16(weights + 8 * d);
          low[d][r] = vmlal_s16(low[d][r], vget_low_s16(words), vget_low_s16(weight));
          high[d][r] = vmlal_high_s16(high[d][r], words, weight);
        }
      }
    }
    int32x4_t totals[4];
    for (int r = 0; r < 4; ++r) {
      totals[r] = vpaddq_s32(low[0][r], high[0][r]);
      if constexpr (Digits == 2) {
        totals[r] = vaddq_s32(totals[r], vshlq_n_s32(vpaddq_s32(low[1][r], high[1][r]), 16));
      }
      for (Index parts = split; parts > 1; parts /= 2) totals[r] = vpaddq_s32(totals[r], totals[r]);
    }
    uint8_t pixels[16];
    vst1q_u8(pixels, to_pixels(totals, blocks.precision));
    for (int r = 0; r < 4; ++r) std::memcpy(out[r] + block * per_block, pixels + 4 * r, 4);
  }
}

void horizontal(const Taps&, const Blocks& blocks, const uint8_t* const* in, const BytePass& pass) {
  for (int r = 0; r < kLines; r += 4) {
    (blocks.digits == 1 ? four_lines<1> : four_lines<2>)(blocks, in + r, pass.out + r);
  }
}

template <int Digits>
void vertical_digits(const Column column, Index n, uint8_t* out) {
  for (Index x = 0; x < n; x += 16) {
    int32x4_t sums[Digits][4];
    for (int d = 0; d < Digits; ++d) {
      for (int j = 0; j < 4; ++j) sums[d][j] = vdupq_n_s32(0);
    }
    for (Index k = 0; k < 2 * column.pairs; ++k) {
      const uint8x16_t bytes = vld1q_u8(column.rows[k] + x);
      const int16x8_t words[2] = {vreinterpretq_s16_u16(vmovl_u8(vget_low_u8(bytes))),
                                  vreinterpretq_s16_u16(vmovl_high_u8(bytes))};
      for (int d = 0; d < Digits; ++d) {
        const int16_t weight = column.word(k, d);
        for (int j = 0; j < 2; ++j) {
          sums[d][2 * j] = vmlal_n_s16(sums[d][2 * j], vget_low_s16(words[j]), weight);
          sums[d][2 * j + 1] = vmlal_high_n_s16(sums[d][2 * j + 1], words[j], weight);
        }
      }
    }
    if constexpr (Digits == 2) {
      for (int j = 0; j < 4; ++j) sums[0][j] = vaddq_s32(sums[0][j], vshlq_n_s32(sums[1][j], 16));
    }
    vst1q_u8(out + x, to_pixels(sums[0], column.precision));
  }
}

void vertical(const Column& column, Index n, uint8_t* out) {
  (column.wide ? vertical_digits<2> : vertical_digits<1>)(column, n, out);
}

Kernels own_kernels() {
  Kernels kernels = generic_kernels("neon");
  kernels.arrange = arrange;
  kernels.deinterleave = deinterleave;
  kernels.horizontal = horizontal;
  kernels.vertical = vertical;
  return kernels;
}

}  // namespace

const Kernels* neon_kernels() {
  static const Kernels kernels = own_kernels();
  return &kernels;
}
#else
const Kernels* neon_kernels() { return nullptr; }
#endif

}  // namespace fastpatch
