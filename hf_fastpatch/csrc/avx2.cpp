// AVX2 with FMA and F16C: Haswell, Zen and later.
#include <cstring>

#include "kernels.h"
#include "next_lines.h"
#include "platform.h"

namespace fastpatch {

#ifdef FASTPATCH_X86
FASTPATCH_BEGIN_TARGET("avx2,fma,f16c")
namespace {

FASTPATCH_INLINE __m128i load16(const void* in) {
  return _mm_loadu_si128(static_cast<const __m128i*>(in));
}
FASTPATCH_INLINE __m256i load(const void* in) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(in));
}
FASTPATCH_INLINE __m256i load_twice(const void* in) {
  return _mm256_broadcastsi128_si256(load16(in));
}
FASTPATCH_INLINE __m256i load_halves(const void* low, const void* high) {
  return _mm256_inserti128_si256(_mm256_castsi128_si256(load16(low)), load16(high), 1);
}
FASTPATCH_INLINE void store(void* out, __m256i v) {
  _mm256_storeu_si256(static_cast<__m256i*>(out), v);
}

struct Floats {
  using Vector = __m256;
  static constexpr int kLanes = 8;
  static constexpr bool kStreams = true;
  static __m256 load(const float* in) { return _mm256_loadu_ps(in); }
  static void store(float* out, __m256 v) { _mm256_storeu_ps(out, v); }
  static __m256 load_bytes(const uint8_t* in) {
    return _mm256_cvtepi32_ps(
        _mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(in))));
  }
  static void stream(float* out, __m256 v) { _mm256_stream_ps(out, v); }
  static void stream_first(float* out, __m256 v, Index) {
    _mm_stream_ps(out, _mm256_castps256_ps128(v));
  }
  static __m256 load_rows(const uint8_t* in, Index stride) {
    return _mm256_castsi256_ps(load_halves(in, in + stride));
  }
  // The last four floats of `a`, and then the first of `b`.
  static __m256 straddle(__m256 a, __m256 b) { return _mm256_permute2f128_ps(a, b, 0x21); }
  static __m256 byte_of(__m256 v, int k) {
    const __m256i shifted = _mm256_srli_epi32(_mm256_castps_si256(v), 8 * k);
    return _mm256_cvtepi32_ps(_mm256_and_si256(shifted, _mm256_set1_epi32(255)));
  }
  static __m256 all(float value) { return _mm256_set1_ps(value); }
  static __m256 add(__m256 a, __m256 b) { return _mm256_add_ps(a, b); }
  static __m256 sub(__m256 a, __m256 b) { return _mm256_sub_ps(a, b); }
  static __m256 mul(__m256 a, __m256 b) { return _mm256_mul_ps(a, b); }
  static __m256 div(__m256 a, __m256 b) { return _mm256_div_ps(a, b); }
  static __m256 fma(__m256 a, __m256 b, __m256 c) { return _mm256_fmadd_ps(a, b, c); }

  static FASTPATCH_INLINE void transpose(__m256* rows) {
    __m256 quads[8];
    for (int r = 0; r < 8; r += 4) {
      const __m256 a = _mm256_unpacklo_ps(rows[r], rows[r + 2]);
      const __m256 b = _mm256_unpacklo_ps(rows[r + 1], rows[r + 3]);
      const __m256 c = _mm256_unpackhi_ps(rows[r], rows[r + 2]);
      const __m256 d = _mm256_unpackhi_ps(rows[r + 1], rows[r + 3]);
      quads[r] = _mm256_unpacklo_ps(a, b), quads[r + 1] = _mm256_unpackhi_ps(a, b);
      quads[r + 2] = _mm256_unpacklo_ps(c, d), quads[r + 3] = _mm256_unpackhi_ps(c, d);
    }
    for (int r = 0; r < 4; ++r) {
      rows[r] = _mm256_permute2f128_ps(quads[r], quads[r + 4], 0x20);
      rows[r + 4] = _mm256_permute2f128_ps(quads[r], quads[r + 4], 0x31);
    }
  }

  static void store_f16(uint8_t* out, __m256 v) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(out),
                     _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
  }

  static void store_bf16(uint8_t* out, __m256 v) {
    const __m256i bits = _mm256_castps_si256(v);
    const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
    const __m256i rounded =
        _mm256_add_epi32(bits, _mm256_add_epi32(odd, _mm256_set1_epi32(0x7FFF)));
    const __m256i nan = _mm256_castps_si256(_mm256_cmp_ps(v, v, _CMP_UNORD_Q));
    const __m256i halves = _mm256_srli_epi32(_mm256_or_si256(rounded, nan), 16);
    _mm_storeu_si128(
        reinterpret_cast<__m128i*>(out),
        _mm_packus_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1)));
  }
};

#include "generic_loops.h"

void deinterleave(const uint8_t* pixels, int pixel_bytes, Index n, uint8_t* const* planes) {
  const __m256i by_channel = _mm256_broadcastsi128_si256(
      pixel_bytes == 3 ? _mm_setr_epi8(0, 3, 6, 9, 1, 4, 7, 10, 2, 5, 8, 11, 0, 0, 0, 0)
                       : _mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 0, 0, 0, 0));
  uint8_t* const out[3] = {planes[0], planes[1], planes[2]};
  // A load takes up to two pixels more than it uses, so the last two go to the tail.
  const Index stop = n >= 34 ? n - 2 : 0;
  for (Index next = 0; next < stop; next += 32) {
    const Index x = next + 32 <= stop ? next : stop - 32;
    __m256i v[4];
    for (int j = 0; j < 4; ++j) {
      const uint8_t* in = pixels + (x + 4 * j) * pixel_bytes;
      v[j] = _mm256_shuffle_epi8(load_halves(in, in + 16 * pixel_bytes), by_channel);
    }
    const __m256i a = _mm256_unpacklo_epi32(v[0], v[1]), b = _mm256_unpacklo_epi32(v[2], v[3]);
    store(out[0] + x, _mm256_unpacklo_epi64(a, b));
    store(out[1] + x, _mm256_unpackhi_epi64(a, b));
    store(out[2] + x, _mm256_unpacklo_epi64(_mm256_unpackhi_epi32(v[0], v[1]),
                                            _mm256_unpackhi_epi32(v[2], v[3])));
  }
  deinterleave_tail(pixels, pixel_bytes, stop, n, planes);
}

FASTPATCH_INLINE __m256i pack(const __m256i* v) {
  return _mm256_packus_epi16(_mm256_packs_epi32(v[0], v[1]), _mm256_packs_epi32(v[2], v[3]));
}

// Adds the products of words, pair by pair, to a running sum.
FASTPATCH_INLINE void add_products(__m256i& sum, __m256i words, __m256i weights) {
  const __m256i products = _mm256_madd_epi16(words, weights);
#if defined(__GNUC__) && !defined(__clang__)
  // Given the intrinsic, GCC copies the sum at each step, or spills the products.
  __asm__("vpaddd %1, %0, %0" : "+x"(sum) : "x"(products));
#else
  sum = _mm256_add_epi32(sum, products);
#endif
}

// Within each half, transposes four vectors of four 32-bit lanes.
FASTPATCH_INLINE void transpose_lanes(__m256i* v) {
  const __m256i a = _mm256_unpacklo_epi32(v[0], v[1]), b = _mm256_unpacklo_epi32(v[2], v[3]);
  const __m256i c = _mm256_unpackhi_epi32(v[0], v[1]), d = _mm256_unpackhi_epi32(v[2], v[3]);
  v[0] = _mm256_unpacklo_epi64(a, b), v[1] = _mm256_unpackhi_epi64(a, b);
  v[2] = _mm256_unpacklo_epi64(c, d), v[3] = _mm256_unpackhi_epi64(c, d);
}

// Each lane holds two pairs of pixels, interleaved. This writes each pair as words.
FASTPATCH_INLINE void widen_pairs(__m256i bytes, __m256i& even, __m256i& odd) {
  even = _mm256_and_si256(bytes, _mm256_set1_epi16(255)), odd = _mm256_srli_epi16(bytes, 8);
}

// Turns a tile of planar rows into vectors, each with one pair of pixels from all eight rows.
void transpose_planes(const uint8_t* const* in, const Tile tile, __m256i* transposed) {
  const __m256i zero = _mm256_setzero_si256();
  for (int c = 0; c < 3; ++c) {
    const uint8_t* lines[kTransposedRows];
    for (int r = 0; r < kTransposedRows; ++r) lines[r] = in[3 * r + c];
    __m256i* pairs = transposed + c;
    for (Index x = 2 * tile.first_pair; x < 2 * tile.stop_pair; x += 16) {
      __m256i rows[4];
      for (int r = 0; r < 4; ++r) rows[r] = load_halves(lines[r] + x, lines[r + 4] + x);
      const __m256i a = _mm256_unpacklo_epi16(rows[0], rows[1]);
      const __m256i b = _mm256_unpacklo_epi16(rows[2], rows[3]);
      const __m256i c = _mm256_unpackhi_epi16(rows[0], rows[1]);
      const __m256i d = _mm256_unpackhi_epi16(rows[2], rows[3]);
      const __m256i bytes[4] = {_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b),
                                _mm256_unpacklo_epi32(c, d), _mm256_unpackhi_epi32(c, d)};
      for (int j = 0; j < 4; ++j, pairs += 2 * 3) {
        pairs[0] = _mm256_unpacklo_epi8(bytes[j], zero);
        pairs[3] = _mm256_unpackhi_epi8(bytes[j], zero);
      }
    }
  }
}

// The same for rows of packed pixels, whose channels are separated on the way.
void transpose_pixels(const uint8_t* const* in, int pixel_bytes, const Tile tile, __m256i* pairs) {
  // Three lanes: red and green of the first pair, the same of the second, and the blue of both.
  const __m256i by_pair = _mm256_broadcastsi128_si256(
      pixel_bytes == 3 ? _mm_setr_epi8(0, 1, 3, 4, 6, 7, 9, 10, 2, 8, 5, 11, 0, 0, 0, 0)
                       : _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 10, 6, 14, 0, 0, 0, 0));
  const uint8_t* lines[kTransposedRows];
  for (int r = 0; r < kTransposedRows; ++r) lines[r] = in[3 * r];
  const Index stop = 2 * tile.stop_pair * pixel_bytes;
  for (Index x = 2 * tile.first_pair * pixel_bytes; x < stop; x += 4 * pixel_bytes, pairs += 6) {
    __m256i v[4];
    for (int r = 0; r < 4; ++r) {
      v[r] = _mm256_shuffle_epi8(load_halves(lines[r] + x, lines[r + 4] + x), by_pair);
    }
    transpose_lanes(v);
    widen_pairs(v[0], pairs[0], pairs[1]);
    widen_pairs(v[1], pairs[3], pairs[4]);
    widen_pairs(v[2], pairs[2], pairs[5]);
  }
}

// Writes 16 outputs of one channel's eight lines. In each vector, a lane has four of one line.
FASTPATCH_INLINE void transpose_out(__m256i* pixels, uint8_t* const* out, Index x) {
  transpose_lanes(pixels);
  for (int r = 0; r < 4; ++r) {
    _mm256_storeu2_m128i(reinterpret_cast<__m128i*>(out[3 * (r + 4)] + x),
                         reinterpret_cast<__m128i*>(out[3 * r] + x), pixels[r]);
  }
}

// The totals of four outputs in each channel. As many are summed at once as the registers hold.
template <int Digits>
FASTPATCH_INLINE void four_totals(const __m256i* const* pairs, const int16_t* words, Index steps,
                                  __m256i half, __m256i (*totals)[4]) {
  constexpr int kAtOnce = 4 / Digits;
#pragma GCC unroll 2
  for (int first = 0; first < 4; first += kAtOnce) {
    __m256i sums[kAtOnce][3][2];
    for (auto& output : sums) {
      for (auto& sum : output) sum[0] = half, sum[1] = _mm256_setzero_si256();
    }
    for (Index step = 0; step < steps; ++step) {
#pragma GCC unroll 4
      for (int i = 0; i < kAtOnce; ++i) {
        for (int d = 0; d < Digits; ++d) {
          int32_t both;
          std::memcpy(&both, words + 2 * ((4 * step + first + i) * Digits + d), 4);
          const __m256i weights = _mm256_set1_epi32(both);
          for (int c = 0; c < 3; ++c) {
            add_products(sums[i][c][d], pairs[first + i][3 * step + c], weights);
          }
        }
      }
    }
    for (int i = 0; i < kAtOnce; ++i) {
      for (int c = 0; c < 3; ++c) {
        const __m256i* const sum = sums[i][c];
        totals[c][first + i] =
            Digits == 1 ? sum[0] : _mm256_add_epi32(sum[0], _mm256_slli_epi32(sum[1], 16));
      }
    }
  }
}

// A vector runs down eight rows: transpose a tile, sum, and transpose back. Shuffling the pixels
// into place at each tap, as the other instruction sets do, takes longer with 16-byte shuffles.
template <int Digits>
void horizontal_tiles(const Blocks& blocks, const uint8_t* const* in, const BytePass& pass) {
  const __m256i half = _mm256_set1_epi32(1 << (blocks.precision - 1));
  const __m256i precision = _mm256_set1_epi32(blocks.precision);
  const __m256i by_row = _mm256_broadcastsi128_si256(
      _mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15));
  __m256i* const transposed = reinterpret_cast<__m256i*>(pass.tile);
  const Index steps = blocks.steps;
  const int32_t* base = blocks.base.data();
  const int16_t* words = blocks.words[0];
  NextLines next(pass.ahead.line, pass.ahead.count, pass.ahead.bytes, blocks.count / 4);
  for (const Tile tile : blocks.tiles) {
    if (pass.pixel_bytes == 1) {
      transpose_planes(in, tile, transposed);
    } else {
      transpose_pixels(in, pass.pixel_bytes, tile, transposed);
    }
    for (Index x = tile.first_output; x < tile.stop_output; x += kTransposedPixels) {
      pass.backlog.advance(kTransposedPixels * kTransposedRows * 8);
      __m256i pixels[3][4];
      for (int four = 0; four < 4; ++four, words += steps * 4 * Digits * 2) {
        next.step();
        const __m256i* pairs[4];
        for (int i = 0; i < 4; ++i) pairs[i] = transposed + *base++;
        __m256i totals[3][4];
        four_totals<Digits>(pairs, words, steps, half, totals);
        for (int c = 0; c < 3; ++c) {
          for (__m256i& total : totals[c]) total = _mm256_srav_epi32(total, precision);
          pixels[c][four] = _mm256_shuffle_epi8(pack(totals[c]), by_row);
        }
      }
      for (int c = 0; c < 3; ++c) transpose_out(pixels[c], pass.out + c, x);
    }
  }
}

void horizontal(const Taps&, const Blocks& blocks, const uint8_t* const* in, const BytePass& pass) {
  (blocks.digits == 1 ? horizontal_tiles<1> : horizontal_tiles<2>)(blocks, in, pass);
}

template <int Digits, int Pairs>
void vertical_pairs(const Column column, Index n, uint8_t* __restrict out) {
  const Index pairs = Pairs ? Pairs : column.pairs;
  const __m256i zero = _mm256_setzero_si256(), precision = _mm256_set1_epi32(column.precision);
  const __m256i half = _mm256_set1_epi32(1 << (column.precision - 1));
  for (Index x = 0; x < n; x += 32) {
    __m256i sums[2][4] = {{half, half, half, half}, {zero, zero, zero, zero}};
    for (Index pair = 0; pair < pairs; ++pair) {
      const __m256i a = load(column.rows[2 * pair] + x), b = load(column.rows[2 * pair + 1] + x);
      const __m256i low = _mm256_unpacklo_epi8(a, b), high = _mm256_unpackhi_epi8(a, b);
      const __m256i words[4] = {_mm256_unpacklo_epi8(low, zero), _mm256_unpackhi_epi8(low, zero),
                                _mm256_unpacklo_epi8(high, zero), _mm256_unpackhi_epi8(high, zero)};
      for (int d = 0; d < Digits; ++d) {
        const __m256i weights = _mm256_set1_epi32(column.both_words(pair, d));
        for (int j = 0; j < 4; ++j) add_products(sums[d][j], words[j], weights);
      }
    }
    for (int j = 0; j < 4; ++j) {
      if (Digits == 2) sums[0][j] = _mm256_add_epi32(sums[0][j], _mm256_slli_epi32(sums[1][j], 16));
      sums[0][j] = _mm256_srav_epi32(sums[0][j], precision);
    }
    store(out + x, pack(sums[0]));
  }
}

template <int Digits>
constexpr decltype(&vertical_pairs<Digits, 0>) kVertical[] = {
    vertical_pairs<Digits, 0>, vertical_pairs<Digits, 1>, vertical_pairs<Digits, 2>,
    vertical_pairs<Digits, 3>, vertical_pairs<Digits, 4>, vertical_pairs<Digits, 5>,
    vertical_pairs<Digits, 6>, vertical_pairs<Digits, 7>, vertical_pairs<Digits, 8>};

void vertical(const Column& column, Index n, uint8_t* out) {
  (column.wide ? kVertical<2> : kVertical<1>)[column.pairs <= 8 ? column.pairs : 0](column, n, out);
}

void fence() { _mm_sfence(); }

Kernels own_kernels() {
  Kernels kernels = generic_kernels("avx2");
  kernels.arrange = arrange_transposed;
  kernels.deinterleave = deinterleave;
  kernels.horizontal = horizontal;
  kernels.vertical = vertical;
  kernels.fence = fence;
  return kernels;
}

}  // namespace
FASTPATCH_END_TARGET

const Kernels* avx2_kernels() {
  if (!cpu_has_avx2()) return nullptr;
  static const Kernels kernels = own_kernels();
  return &kernels;
}
#else
const Kernels* avx2_kernels() { return nullptr; }
#endif

}  // namespace fastpatch
