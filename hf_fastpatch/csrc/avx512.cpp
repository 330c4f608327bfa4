// AVX-512 with VBMI and VNNI: Ice Lake, Zen 4 and later.
#include <cstring>

#include "kernels.h"
#include "next_lines.h"
#include "platform.h"

namespace fastpatch {

#ifdef FASTPATCH_X86
FASTPATCH_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512vl,avx512vbmi,avx512vnni")
namespace {

struct Floats {
  using Vector = __m512;
  static constexpr int kLanes = 16;
  static constexpr bool kStreams = true;
  static __m512 load(const float* in) { return _mm512_loadu_ps(in); }
  static void store(float* out, __m512 v) { _mm512_storeu_ps(out, v); }
  static __m512 load_bytes(const uint8_t* in) {
    return _mm512_cvtepi32_ps(
        _mm512_cvtepu8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(in))));
  }
  static void stream(float* out, __m512 v) { _mm512_stream_ps(out, v); }
  static void stream_first(float* out, __m512 v, Index n) {
    _mm_stream_ps(out, _mm512_castps512_ps128(v));
    if (n > 4) _mm_stream_ps(out + 4, _mm512_extractf32x4_ps(v, 1));
    if (n > 8) _mm_stream_ps(out + 8, _mm512_extractf32x4_ps(v, 2));
  }
  static __m512 load_rows(const uint8_t* in, Index stride) {
    const auto* const first = reinterpret_cast<const __m128i*>(in);
    __m512i rows = _mm512_broadcast_i32x4(_mm_loadu_si128(first));
    for (int r = 1; r < 4; ++r) {
      const __m128i row = _mm_loadu_si128(reinterpret_cast<const __m128i*>(in + r * stride));
      rows = _mm512_mask_broadcast_i32x4(rows, static_cast<__mmask16>(15 << 4 * r), row);
    }
    return _mm512_castsi512_ps(rows);
  }
  static __m512 straddle(__m512 a, __m512 b) {
    return _mm512_castsi512_ps(
        _mm512_alignr_epi32(_mm512_castps_si512(b), _mm512_castps_si512(a), 12));
  }
  static __m512 byte_of(__m512 v, int k) {
    const __m512i shifted = _mm512_srli_epi32(_mm512_castps_si512(v), 8 * k);
    return _mm512_cvtepi32_ps(_mm512_and_si512(shifted, _mm512_set1_epi32(255)));
  }
  static __m512 all(float value) { return _mm512_set1_ps(value); }
  static __m512 add(__m512 a, __m512 b) { return _mm512_add_ps(a, b); }
  static __m512 sub(__m512 a, __m512 b) { return _mm512_sub_ps(a, b); }
  static __m512 mul(__m512 a, __m512 b) { return _mm512_mul_ps(a, b); }
  static __m512 div(__m512 a, __m512 b) { return _mm512_div_ps(a, b); }
  static __m512 fma(__m512 a, __m512 b, __m512 c) { return _mm512_fmadd_ps(a, b, c); }

  static FASTPATCH_INLINE void transpose(__m512* rows) {
    __m512 quads[16];
    for (int r = 0; r < 16; r += 4) {
      const __m512 a = _mm512_unpacklo_ps(rows[r], rows[r + 2]);
      const __m512 b = _mm512_unpacklo_ps(rows[r + 1], rows[r + 3]);
      const __m512 c = _mm512_unpackhi_ps(rows[r], rows[r + 2]);
      const __m512 d = _mm512_unpackhi_ps(rows[r + 1], rows[r + 3]);
      quads[r] = _mm512_unpacklo_ps(a, b), quads[r + 1] = _mm512_unpackhi_ps(a, b);
      quads[r + 2] = _mm512_unpacklo_ps(c, d), quads[r + 3] = _mm512_unpackhi_ps(c, d);
    }
    for (int r = 0; r < 4; ++r) {
      const __m512 a = _mm512_shuffle_f32x4(quads[r], quads[r + 4], 0x88);
      const __m512 b = _mm512_shuffle_f32x4(quads[r + 8], quads[r + 12], 0x88);
      const __m512 c = _mm512_shuffle_f32x4(quads[r], quads[r + 4], 0xDD);
      const __m512 d = _mm512_shuffle_f32x4(quads[r + 8], quads[r + 12], 0xDD);
      rows[r] = _mm512_shuffle_f32x4(a, b, 0x88), rows[r + 8] = _mm512_shuffle_f32x4(a, b, 0xDD);
      rows[r + 4] = _mm512_shuffle_f32x4(c, d, 0x88);
      rows[r + 12] = _mm512_shuffle_f32x4(c, d, 0xDD);
    }
  }

  static void store_f16(uint8_t* out, __m512 v) {
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(out),
                        _mm512_maskz_cvtps_ph(0xFFFF, v, _MM_FROUND_TO_NEAREST_INT));
  }

  static void store_bf16(uint8_t* out, __m512 v) {
    const __m512i bits = _mm512_castps_si512(v);
    const __m512i odd = _mm512_and_si512(_mm512_srli_epi32(bits, 16), _mm512_set1_epi32(1));
    const __m512i rounded =
        _mm512_add_epi32(bits, _mm512_add_epi32(odd, _mm512_set1_epi32(0x7FFF)));
    const __m512i halves = _mm512_mask_srli_epi32(
        _mm512_set1_epi32(0xFFFF), _mm512_cmp_ps_mask(v, v, _CMP_ORD_Q), rounded, 16);
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(out), _mm512_cvtepi32_epi16(halves));
  }
};

#include "generic_loops.h"

FASTPATCH_INLINE __m512i load(const void* in) { return _mm512_loadu_si512(in); }

struct Permutation {
  alignas(64) uint8_t from[64];
};

// Where channel c of 64 pixels lies, within 128 bytes of the packed input.
constexpr Permutation channel_bytes(int pixel_bytes, int c) {
  Permutation result{};
  for (int x = 0; x < 64; ++x) result.from[x] = static_cast<uint8_t>((x * pixel_bytes + c) % 128);
  return result;
}

template <int PixelBytes>
Index deinterleave_vectors(const uint8_t* pixels, Index n, uint8_t* const* planes) {
  static constexpr Permutation kFrom[3] = {
      channel_bytes(PixelBytes, 0), channel_bytes(PixelBytes, 1), channel_bytes(PixelBytes, 2)};
  // Leaves out the very last byte of four-byte pixels, which may lie outside the buffer.
  constexpr __mmask64 kLast = PixelBytes == 4 ? ~0ull >> 1 : ~0ull;
  if (n < 64) return 0;
  uint8_t* const out[3] = {planes[0], planes[1], planes[2]};
  for (Index next = 0; next < n; next += 64) {
    const Index x = next + 64 <= n ? next : n - 64;
    const uint8_t* in = pixels + x * PixelBytes;
    const __m512i first = load(in), second = load(in + 64), third = load(in + 128);
    const __m512i last = _mm512_maskz_loadu_epi8(kLast, in + 64 * (PixelBytes - 1));
    for (int c = 0; c < 3; ++c) {
      const __m512i from = load(kFrom[c].from);
      const __mmask64 later = ~0ull << ((128 - c + PixelBytes - 1) / PixelBytes);
      _mm512_storeu_si512(
          out[c] + x, _mm512_mask_blend_epi8(later, _mm512_permutex2var_epi8(first, from, second),
                                             _mm512_permutex2var_epi8(third, from, last)));
    }
  }
  return n;
}

void deinterleave(const uint8_t* pixels, int pixel_bytes, Index n, uint8_t* const* planes) {
  const Index done = pixel_bytes == 3 ? deinterleave_vectors<3>(pixels, n, planes)
                                      : deinterleave_vectors<4>(pixels, n, planes);
  deinterleave_tail(pixels, pixel_bytes, done, n, planes);
}

FASTPATCH_INLINE __m512i pack(const __m512i* v) {
  return _mm512_packus_epi16(_mm512_packs_epi32(v[0], v[1]), _mm512_packs_epi32(v[2], v[3]));
}

Blocks arrange(const Taps& taps) { return arrange_blocks(taps, {16, 64, 2}); }

// Sums of neighbouring lanes: in each quarter, two from `a` and then two from `b`.
FASTPATCH_INLINE __m512i add_pairs(__m512i a, __m512i b) {
  const __m512 x = _mm512_castsi512_ps(a), y = _mm512_castsi512_ps(b);
  return _mm512_add_epi32(_mm512_castps_si512(_mm512_shuffle_ps(x, y, 0x88)),
                          _mm512_castps_si512(_mm512_shuffle_ps(x, y, 0xDD)));
}

// Puts the packed pixels of `split` blocks in order, with one line in each quarter.
constexpr Permutation line_order(int split) {
  Permutation result{};
  const int per_block = 16 / split, per_quarter = 4 / split;
  for (int i = 0; i < 64; ++i) {
    const int line = i / 16, block = i % 16 / per_block, x = i % per_block;
    result.from[i] = static_cast<uint8_t>(x / per_quarter * 16 + (block * 4 + line) * per_quarter +
                                          x % per_quarter);
  }
  return result;
}

// One block's sums for N lines.
template <int Digits, int Steps, int N>
FASTPATCH_INLINE void block_sums(const Blocks& blocks, Index block, Index split, __m512i half,
                                 const uint8_t* const* in, __m512i* out) {
  const Index steps = Steps ? Steps : blocks.steps, per_window = Steps ? 4 : 2;
  const int16_t* weights = blocks.words[0] + block * steps * 32 * Digits;
  const __m512i onwards = _mm512_set1_epi8(static_cast<char>(2 * split));
  __m512i sums[2][N];
  for (int r = 0; r < N; ++r) sums[0][r] = half, sums[1][r] = _mm512_setzero_si512();
#pragma GCC unroll 2
  for (Index first = 0; first < steps; first += per_window) {
    const Index x = blocks.base[block] + 2 * split * first;
    __m512i windows[N], shuffle = load(blocks.shuffle[0] + 64 * block);
    for (int r = 0; r < N; ++r) windows[r] = load(in[r] + x);
#pragma GCC unroll 4
    for (int step = 0; step < per_window; ++step, weights += 32 * Digits) {
      if (first + step == steps) break;
      for (int r = 0; r < N; ++r) {
        const __m512i pairs =
            _mm512_maskz_permutexvar_epi8(0x5555555555555555, shuffle, windows[r]);
        for (int d = 0; d < Digits; ++d)
          sums[d][r] = _mm512_dpwssd_epi32(sums[d][r], pairs, load(weights + 32 * d));
      }
      shuffle = _mm512_add_epi8(shuffle, onwards);
    }
  }
  for (int r = 0; r < N; ++r) {
    out[r] =
        Digits == 1 ? sums[0][r] : _mm512_add_epi32(sums[0][r], _mm512_slli_epi32(sums[1][r], 16));
  }
}

// Writes the 16 totals of each of four lines as pixels.
FASTPATCH_INLINE void store_pixels(__m512i* totals, __m512i precision, __m512i order,
                                   uint8_t* const* out, Index x) {
  for (int r = 0; r < 4; ++r) totals[r] = _mm512_srav_epi32(totals[r], precision);
  const __m512i pixels = _mm512_permutexvar_epi8(order, pack(totals));
  const __m128i lines[4] = {_mm512_castsi512_si128(pixels), _mm512_extracti32x4_epi32(pixels, 1),
                            _mm512_extracti32x4_epi32(pixels, 2),
                            _mm512_extracti32x4_epi32(pixels, 3)};
  for (int r = 0; r < 4; ++r) _mm_storeu_si128(reinterpret_cast<__m128i*>(out[r] + x), lines[r]);
}

// Blocks go in groups that fill one vector with pixels, so that they share the work of packing.
template <int Digits, int Split, int Steps>
void horizontal_blocks(const Blocks& blocks, const uint8_t* const* in, uint8_t* const* out,
                       const Ahead& ahead, Backlog& backlog) {
  constexpr int kGroup = Split ? Split : 1;
  // Sums wait on one another less, the more lines there are at once.
  constexpr int kAtOnce = Digits == 1 && Split == 1 ? 12 : 4;
  static constexpr Permutation kOrder = line_order(kGroup);
  const __m512i precision = _mm512_set1_epi32(blocks.precision), order = load(kOrder.from);
  const __m512i evens = _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 0, 0, 0, 0, 0, 0, 0, 0);
  const Index count = blocks.count, split = Split ? Split : blocks.split, per_block = 16 / split;
  // One lane of each output starts at a half, for rounding.
  const __m512i half = _mm512_maskz_set1_epi32(static_cast<__mmask16>(0xFFFF / ((1 << split) - 1)),
                                               1 << (blocks.precision - 1));
  NextLines next(ahead.line, kLines, ahead.bytes, count * (kLines / kAtOnce));
  for (Index group = 0; group < count; group += kGroup) {
    backlog.advance();
    for (int line = 0; line < kLines; line += kAtOnce) {
      __m512i totals[kAtOnce];
#pragma GCC unroll 4
      for (int member = 0; member < kGroup; ++member) {
        next.step();
        __m512i sum[kAtOnce];
        block_sums<Digits, Steps, kAtOnce>(blocks, group + member, split, half, in + line, sum);
        if constexpr (Split == 4) {
          totals[member] = add_pairs(add_pairs(sum[0], sum[1]), add_pairs(sum[2], sum[3]));
        } else if constexpr (Split == 2) {
          totals[2 * member] = add_pairs(sum[0], sum[1]);
          totals[2 * member + 1] = add_pairs(sum[2], sum[3]);
        } else {
          for (int r = 0; r < kAtOnce; ++r) {
            for (Index parts = split; parts > 1; parts /= 2) {
              sum[r] = _mm512_permutexvar_epi32(
                  evens, _mm512_add_epi32(sum[r], _mm512_srli_epi64(sum[r], 32)));
            }
            totals[r] = sum[r];
          }
        }
      }
      for (int r = 0; r < kAtOnce; r += 4) {
        store_pixels(totals + r, precision, order, out + line + r, group * per_block);
      }
    }
  }
}

// Up to eight steps are unrolled where four of them can share a window. 0 takes any number.
template <int Digits, int Split>
auto unrolled_for(const Blocks& blocks) {
  constexpr decltype(&horizontal_blocks<Digits, Split, 0>) kBySteps[] = {
      horizontal_blocks<Digits, Split, 0>, horizontal_blocks<Digits, Split, 1>,
      horizontal_blocks<Digits, Split, 2>, horizontal_blocks<Digits, Split, 3>,
      horizontal_blocks<Digits, Split, 4>, horizontal_blocks<Digits, Split, 5>,
      horizontal_blocks<Digits, Split, 6>, horizontal_blocks<Digits, Split, 7>,
      horizontal_blocks<Digits, Split, 8>};
  return kBySteps[blocks.steps <= 8 && blocks.spread + 8 * Split <= 64 ? blocks.steps : 0];
}

template <int Digits>
auto horizontal_for(const Blocks& blocks) {
  if (blocks.split == 1) return unrolled_for<Digits, 1>(blocks);
  if (blocks.split == 2) return unrolled_for<Digits, 2>(blocks);
  if (blocks.split == 4) return unrolled_for<Digits, 4>(blocks);
  return horizontal_blocks<Digits, 0, 0>;  // any split
}

void horizontal(const Taps&, const Blocks& blocks, const uint8_t* const* in, const BytePass& pass) {
  (blocks.digits == 1 ? horizontal_for<1> : horizontal_for<2>)(blocks)(blocks, in, pass.out,
                                                                       pass.ahead, pass.backlog);
}

template <int Digits, int Pairs>
void vertical_pairs(const Column column, Index n, uint8_t* __restrict out) {
  const Index pairs = Pairs ? Pairs : column.pairs;
  const __m512i zero = _mm512_setzero_si512(), precision = _mm512_set1_epi32(column.precision);
  const __m512i half = _mm512_set1_epi32(1 << (column.precision - 1));
  for (Index x = 0; x < n; x += 64) {
    __m512i sums[2][4] = {{half, half, half, half}, {zero, zero, zero, zero}};
    for (Index pair = 0; pair < pairs; ++pair) {
      const __m512i a = load(column.rows[2 * pair] + x), b = load(column.rows[2 * pair + 1] + x);
      const __m512i low = _mm512_unpacklo_epi8(a, b), high = _mm512_unpackhi_epi8(a, b);
      const __m512i words[4] = {_mm512_unpacklo_epi8(low, zero), _mm512_unpackhi_epi8(low, zero),
                                _mm512_unpacklo_epi8(high, zero), _mm512_unpackhi_epi8(high, zero)};
      for (int d = 0; d < Digits; ++d) {
        const __m512i weights = _mm512_set1_epi32(column.both_words(pair, d));
        for (int j = 0; j < 4; ++j) sums[d][j] = _mm512_dpwssd_epi32(sums[d][j], words[j], weights);
      }
    }
    for (int j = 0; j < 4; ++j) {
      if (Digits == 2) sums[0][j] = _mm512_add_epi32(sums[0][j], _mm512_slli_epi32(sums[1][j], 16));
      sums[0][j] = _mm512_srav_epi32(sums[0][j], precision);
    }
    _mm512_storeu_si512(out + x, pack(sums[0]));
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

// The order of keys in which the unpacks of look_up_planes leave whole elements in sequence.
constexpr Permutation key_order(int element_bytes) {
  Permutation result{};
  const int run = 16 / element_bytes;
  for (int i = 0; i < 64; ++i) {
    result.from[i] = static_cast<uint8_t>(i % 16 / run * 4 * run + i / 16 * run + i % run);
  }
  return result;
}

// Looks up each byte of the elements in a table held in registers: no gather and no division.
template <int Bytes>
void look_up_planes(const uint8_t* in, Index n, const ValueTable& table, uint8_t* out) {
  static constexpr Permutation kOrder = key_order(Bytes);
  __m512i quarters[Bytes][4];
  for (int b = 0; b < Bytes; ++b) {
    for (int q = 0; q < 4; ++q) quarters[b][q] = load(table.planes[b] + 64 * q);
  }
  for (Index i = 0; i < n; i += 64, out += 64 * Bytes) {
    const __m512i keys = _mm512_permutexvar_epi8(load(kOrder.from), load(in + i));
    const __mmask64 upper = _mm512_movepi8_mask(keys);
    __m512i bytes[Bytes], words[Bytes];
    for (int b = 0; b < Bytes; ++b) {
      bytes[b] = _mm512_mask_blend_epi8(
          upper, _mm512_permutex2var_epi8(quarters[b][0], keys, quarters[b][1]),
          _mm512_permutex2var_epi8(quarters[b][2], keys, quarters[b][3]));
    }
    for (int b = 0; b < Bytes; b += 2) {
      words[b] = _mm512_unpacklo_epi8(bytes[b], bytes[b + 1]);
      words[b + 1] = _mm512_unpackhi_epi8(bytes[b], bytes[b + 1]);
    }
    for (int j = 0; j < 2; ++j) {
      if constexpr (Bytes == 2) {
        _mm512_storeu_si512(out + 64 * j, words[j]);
      } else {
        _mm512_storeu_si512(out + 128 * j, _mm512_unpacklo_epi16(words[j], words[j + 2]));
        _mm512_storeu_si512(out + 128 * j + 64, _mm512_unpackhi_epi16(words[j], words[j + 2]));
      }
    }
  }
}

void look_up(const uint8_t* in, Index n, const ValueTable& table, int element_bytes, uint8_t* out) {
  (element_bytes == 4 ? look_up_planes<4> : look_up_planes<2>)(in, n, table, out);
}

void fence() { _mm_sfence(); }

Kernels own_kernels() {
  Kernels kernels = generic_kernels("avx512");
  kernels.arrange = arrange;
  kernels.deinterleave = deinterleave;
  kernels.horizontal = horizontal;
  kernels.vertical = vertical;
  kernels.look_up = look_up;
  kernels.fence = fence;
  return kernels;
}

}  // namespace
FASTPATCH_END_TARGET

const Kernels* avx512_kernels() {
  if (!cpu_has_avx512()) return nullptr;
  static const Kernels kernels = own_kernels();
  return &kernels;
}
#else
const Kernels* avx512_kernels() { return nullptr; }
#endif

}  // namespace fastpatch
