// AVX2 with FMA and F16C: Haswell, Zen and later.
#include <cstring>

#include "kernels.h"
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
  static __m256 load(const float* in) { return _mm256_loadu_ps(in); }
  static void store(float* out, __m256 v) { _mm256_storeu_ps(out, v); }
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

// Each half of a vector is one line's block, so two vectors cover the four lines.
template <int Digits, int Steps>
void horizontal_blocks(const Blocks& blocks, const uint8_t* const* in_lines,
                       uint8_t* const* out_lines, const Ahead& ahead) {
  const uint8_t* const in[kLines] = {in_lines[0], in_lines[1], in_lines[2], in_lines[3]};
  uint8_t* const out[kLines] = {out_lines[0], out_lines[1], out_lines[2], out_lines[3]};
  const __m256i half = _mm256_set1_epi32(1 << (blocks.precision - 1));
  const __m256i precision = _mm256_set1_epi32(blocks.precision);
  const Index count = blocks.count, steps = Steps ? Steps : blocks.steps,
              split = Steps ? 1 : blocks.split;
  const Index per_block = 4 / split, ahead_step = ahead.bytes / count + 1;
  const int32_t* const bases = blocks.base.data();
  const uint8_t* const shuffles = blocks.shuffle.data();
  const int16_t* weights = blocks.words.data();
  Index fetched = 0;
  for (Index block = 0; block < count; ++block) {
    for (; fetched < (block + 1) * ahead_step; fetched += 64) {
      for (uintptr_t line : ahead.line) prefetch(line + fetched);
    }
    const __m256i shuffle[2] = {load_twice(shuffles + 32 * block),
                                load_twice(shuffles + 32 * block + 16)};
    __m256i sums[Digits][2];
    for (int d = 0; d < Digits; ++d) sums[d][0] = sums[d][1] = _mm256_setzero_si256();
    Index x = bases[block];
    for (Index step = 0; step < steps; ++step, x += 4 * split, weights += 16 * Digits) {
      for (int v = 0; v < 2; ++v) {
        const __m256i window = load_halves(in[v] + x, in[v + 2] + x);
        const __m256i a = _mm256_shuffle_epi8(window, shuffle[0]);
        const __m256i b = _mm256_shuffle_epi8(window, shuffle[1]);
        for (int d = 0; d < Digits; ++d) {
          sums[d][v] = _mm256_add_epi32(
              sums[d][v], _mm256_add_epi32(_mm256_madd_epi16(a, load_twice(weights + 16 * d)),
                                           _mm256_madd_epi16(b, load_twice(weights + 16 * d + 8))));
        }
      }
    }
    __m256i totals[2];
    for (int v = 0; v < 2; ++v) {
      __m256i total = sums[0][v];
      if constexpr (Digits == 2) total = _mm256_add_epi32(total, _mm256_slli_epi32(sums[1][v], 16));
      if (split > 1) total = _mm256_hadd_epi32(total, total);
      if (split > 2) total = _mm256_hadd_epi32(total, total);
      totals[v] = _mm256_srav_epi32(_mm256_add_epi32(total, half), precision);
    }
    const __m256i words = _mm256_packs_epi32(totals[0], totals[1]);
    const __m128i pixels =
        _mm_packus_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
    const int lines[kLines] = {_mm_cvtsi128_si32(pixels), _mm_extract_epi32(pixels, 1),
                               _mm_extract_epi32(pixels, 2), _mm_extract_epi32(pixels, 3)};
    for (int r = 0; r < kLines; ++r) std::memcpy(out[r] + block * per_block, lines + r, 4);
  }
}

// Downscales of up to four times have their steps unrolled; Steps = 0 takes any.
template <int Digits>
constexpr decltype(&horizontal_blocks<Digits, 0>) kHorizontal[] = {
    horizontal_blocks<Digits, 0>, horizontal_blocks<Digits, 1>, horizontal_blocks<Digits, 2>,
    horizontal_blocks<Digits, 3>, horizontal_blocks<Digits, 4>};

void horizontal(const Taps&, const Blocks& blocks, const uint8_t* const* in, uint8_t* const* out,
                const Ahead& ahead) {
  const Index steps = blocks.split == 1 && blocks.steps <= 4 ? blocks.steps : 0;
  (blocks.digits == 1 ? kHorizontal<1> : kHorizontal<2>)[steps](blocks, in, out, ahead);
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
        const __m256i weights = _mm256_set1_epi32(column.words[2 * pair + d]);
        for (int j = 0; j < 4; ++j) {
          sums[d][j] = _mm256_add_epi32(sums[d][j], _mm256_madd_epi16(words[j], weights));
        }
      }
    }
    for (int j = 0; j < 4; ++j) {
      if (Digits == 2) sums[0][j] = _mm256_add_epi32(sums[0][j], _mm256_slli_epi32(sums[1][j], 16));
      sums[0][j] = _mm256_srav_epi32(sums[0][j], precision);
    }
    store(out + x, _mm256_packus_epi16(_mm256_packs_epi32(sums[0][0], sums[0][1]),
                                       _mm256_packs_epi32(sums[0][2], sums[0][3])));
  }
}

template <int Digits>
constexpr decltype(&vertical_pairs<Digits, 0>) kVertical[] = {
    vertical_pairs<Digits, 0>, vertical_pairs<Digits, 1>, vertical_pairs<Digits, 2>,
    vertical_pairs<Digits, 3>, vertical_pairs<Digits, 4>, vertical_pairs<Digits, 5>,
    vertical_pairs<Digits, 6>, vertical_pairs<Digits, 7>};

void vertical(const Column& column, Index n, uint8_t* out) {
  (column.wide ? kVertical<2> : kVertical<1>)[column.pairs <= 7 ? column.pairs : 0](column, n, out);
}

void stream(uint8_t* out, const uint8_t* in, Index bytes) {
  for (Index i = 0; i < bytes; i += 32) {
    _mm256_stream_si256(reinterpret_cast<__m256i*>(out + i), load(in + i));
  }
}

void fence() { _mm_sfence(); }

Kernels own_kernels() {
  Kernels kernels = generic_kernels("avx2");
  kernels.arrange = word_blocks;
  kernels.deinterleave = deinterleave;
  kernels.horizontal = horizontal;
  kernels.vertical = vertical;
  kernels.stream = stream;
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
