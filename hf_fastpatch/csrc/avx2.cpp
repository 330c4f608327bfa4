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

Blocks arrange(const Taps& taps) { return arrange_blocks(taps, {8, 16, 1}); }

FASTPATCH_INLINE __m256i pack(const __m256i* v) {
  return _mm256_packus_epi16(_mm256_packs_epi32(v[0], v[1]), _mm256_packs_epi32(v[2], v[3]));
}

// Sums of neighbouring lanes: in each half, two from `a` and then two from `b`.
FASTPATCH_INLINE __m256i add_pairs(__m256i a, __m256i b) {
  const __m256 x = _mm256_castsi256_ps(a), y = _mm256_castsi256_ps(b);
  return _mm256_add_epi32(_mm256_castps_si256(_mm256_shuffle_ps(x, y, 0x88)),
                          _mm256_castps_si256(_mm256_shuffle_ps(x, y, 0xDD)));
}

// Sums wait on one another less, the more lines there are at once.
template <int Digits>
constexpr int kAtOnce = Digits == 1 ? kLines : 4;

// One block's sums for several lines.
template <int Digits, int Split, int Steps>
FASTPATCH_INLINE void block_sums(const Blocks& blocks, Index block, __m256i half,
                                 const uint8_t* const* in, __m256i* out) {
  const Index steps = Steps ? Steps : blocks.steps;
  const int16_t* weights = blocks.words[0] + block * steps * 16 * Digits;
  const __m256i shuffle = load(blocks.shuffle[0] + 32 * block), zero = _mm256_setzero_si256();
  __m256i sums[2][kAtOnce<Digits>];
  for (int r = 0; r < kAtOnce<Digits>; ++r) sums[0][r] = half, sums[1][r] = zero;
  Index x = blocks.base[block];
#pragma GCC unroll 4
  for (Index step = 0; step < steps; ++step, x += 2 * Split, weights += 16 * Digits) {
    for (int r = 0; r < kAtOnce<Digits>; ++r) {
      const __m256i pairs = _mm256_shuffle_epi8(load_twice(in[r] + x), shuffle);
      for (int d = 0; d < Digits; ++d) {
        sums[d][r] = _mm256_add_epi32(sums[d][r], _mm256_madd_epi16(pairs, load(weights + 16 * d)));
        FASTPATCH_SETTLE(sums[d][r]);
      }
    }
  }
  for (int r = 0; r < kAtOnce<Digits>; ++r) {
    out[r] =
        Digits == 1 ? sums[0][r] : _mm256_add_epi32(sums[0][r], _mm256_slli_epi32(sums[1][r], 16));
  }
}

// The sums of `Count` blocks, with as many neighbouring lanes added up.
template <int Digits, int Split, int Steps, int Count = Split>
FASTPATCH_INLINE void group_sums(const Blocks& blocks, Index block, __m256i half,
                                 const uint8_t* const* in, __m256i* out) {
  if constexpr (Count == 1) {
    block_sums<Digits, Split, Steps>(blocks, block, half, in, out);
  } else {
    __m256i a[kAtOnce<Digits>], b[kAtOnce<Digits>];
    group_sums<Digits, Split, Steps, Count / 2>(blocks, block, half, in, a);
    group_sums<Digits, Split, Steps, Count / 2>(blocks, block + Count / 2, half, in, b);
    for (int r = 0; r < kAtOnce<Digits>; ++r) {
      out[r] = Count < 8 ? add_pairs(a[r], b[r])
                         : _mm256_add_epi32(_mm256_permute2x128_si256(a[r], b[r], 0x20),
                                            _mm256_permute2x128_si256(a[r], b[r], 0x31));
    }
  }
}

// Writes the eight totals of each of four lines as pixels. A vector's halves take turns in runs.
template <int Run>
FASTPATCH_INLINE void store_pixels(__m256i* totals, __m256i precision, uint8_t* const* out,
                                   Index x) {
  for (int r = 0; r < 4; ++r) totals[r] = _mm256_srav_epi32(totals[r], precision);
  const __m256i pixels = pack(totals);
  const __m128i a = _mm256_castsi256_si128(pixels), b = _mm256_extracti128_si256(pixels, 1);
  __m128i pairs[2] = {_mm_unpacklo_epi32(a, b), _mm_unpackhi_epi32(a, b)};
  if (Run == 2) pairs[0] = _mm_unpacklo_epi16(a, b), pairs[1] = _mm_unpackhi_epi16(a, b);
  if (Run == 1) pairs[0] = _mm_unpacklo_epi8(a, b), pairs[1] = _mm_unpackhi_epi8(a, b);
  for (int r = 0; r < 4; r += 2) {
    _mm_storel_epi64(reinterpret_cast<__m128i*>(out[r] + x), pairs[r / 2]);
    _mm_storeh_pi(reinterpret_cast<__m64*>(out[r + 1] + x), _mm_castsi128_ps(pairs[r / 2]));
  }
}

// Blocks go in groups of eight pixels, so that they share the work of packing.
template <int Digits, int Split, int Steps>
void horizontal_blocks(const Blocks& blocks, const uint8_t* const* in, uint8_t* const* out,
                       const Ahead& ahead, Backlog& backlog) {
  // One lane of each output starts at a half, for rounding.
  int32_t halves[8] = {};
  for (int lane = 0; lane < 8; lane += Split) halves[lane] = 1 << (blocks.precision - 1);
  const __m256i half = load(halves), precision = _mm256_set1_epi32(blocks.precision);
  const Index groups = blocks.count / Split;
  NextLines next(ahead.line, kLines, ahead.bytes, groups);
  for (Index group = 0; group < groups; ++group) {
    backlog.advance();
    next.step();
    for (int line = 0; line < kLines; line += kAtOnce<Digits>) {
      __m256i totals[kAtOnce<Digits>];
      group_sums<Digits, Split, Steps>(blocks, group * Split, half, in + line, totals);
      for (int r = 0; r < kAtOnce<Digits>; r += 4) {
        store_pixels<(Split < 8 ? 4 / Split : 4)>(totals + r, precision, out + line + r, 8 * group);
      }
    }
  }
}

// Downscales of up to four times have their steps unrolled; Steps = 0 takes any.
template <int Digits>
auto horizontal_for(const Blocks& blocks) {
  if (blocks.split == 1 && blocks.steps == 2) return horizontal_blocks<Digits, 1, 2>;
  if (blocks.split == 1 && blocks.steps == 3) return horizontal_blocks<Digits, 1, 3>;
  if (blocks.split == 1 && blocks.steps == 4) return horizontal_blocks<Digits, 1, 4>;
  if (blocks.split == 2 && blocks.steps == 3) return horizontal_blocks<Digits, 2, 3>;
  if (blocks.split == 2 && blocks.steps == 4) return horizontal_blocks<Digits, 2, 4>;
  if (blocks.split == 1) return horizontal_blocks<Digits, 1, 0>;
  if (blocks.split == 2) return horizontal_blocks<Digits, 2, 0>;
  if (blocks.split == 4) return horizontal_blocks<Digits, 4, 0>;
  return horizontal_blocks<Digits, 8, 0>;
}

void horizontal(const Taps&, const Blocks& blocks, const uint8_t* const* in, uint8_t* const* out,
                const Ahead& ahead, Backlog& backlog) {
  (blocks.digits == 1 ? horizontal_for<1> : horizontal_for<2>)(blocks)(blocks, in, out, ahead,
                                                                       backlog);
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
        for (int j = 0; j < 4; ++j) {
          sums[d][j] = _mm256_add_epi32(sums[d][j], _mm256_madd_epi16(words[j], weights));
          FASTPATCH_SETTLE(sums[d][j]);
        }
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
  kernels.arrange = arrange;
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
