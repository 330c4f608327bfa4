// The inner loops that an instruction set provides, and the tap tables that they read.
#pragma once

#include <cstdint>
#include <cstring>
#include <vector>

#include "backlog.h"
#include "scratch.h"

namespace fastpatch {

// Rows that one integer horizontal call resizes by shuffles. Their lines share the weights' loads.
constexpr int kRows = 4, kLines = 3 * kRows;
constexpr int kMaxFloatLanes = 16;
// Outputs per transposed tile of the float horizontal pass; keeps the tile in L1.
constexpr Index kFloatTile = 32;
// A turned picture is read in tiles: this many of its stored lines, and a cache line of each.
constexpr Index kTurnLines = 16, kTurnBytes = 64;

enum class Element { u8, f32, f16, bf16 };

// Output i of an axis is the sum over k < count[i] of weight[i * width + k] * input[start[i] + k].
struct Taps {
  Index inputs = 0, outputs = 0, width = 0;
  std::vector<int32_t> start, count;
  // Integer taps: fixed point, with `precision` fractional bits.
  std::vector<int32_t> weight;
  int precision = 0;
  // Float taps: those from fused_from[i] on are added by fused multiply-add.
  std::vector<float> float_weight;
  std::vector<int32_t> fused_from;
};

// The stretch of an axis from `first` to `first + length` is resampled to `outputs` pixels.
struct Sampling {
  Index inputs, outputs;
  double first, length;
  int radius;      // of the filter
  int in_16_bits;  // whether the precision is lowered until every weight fits, as in torch
};

Taps integer_taps(const Sampling& sampling);
bool weights_within(const Taps& taps, int32_t low, int32_t high);

// What an instruction set's horizontal kernel takes in.
struct BlockShape {
  int lanes, window_bytes;
  int steps_per_window;  // at least this many steps can pick from one window
};

// Outputs whose inputs are transposed together. Inputs are counted in pairs of pixels.
struct Tile {
  Index first_output, stop_output, first_pair, stop_pair;
};

// Horizontal integer taps, rearranged for byte shuffles. A block is one vector of 32-bit lanes. At
// each step, every lane picks two neighbouring bytes out of a loaded window. `split` lanes share
// an output, which keeps a block's bytes inside the window however strong the downscale.
struct Blocks {
  Index count = 0;  // a multiple of `split`
  Index steps = 0;
  Index reach = 0;   // bytes that may be read from the start of a line
  Index spread = 0;  // the furthest that an output starts from its block's base
  int split = 1, digits = 1, precision = 0;
  std::vector<int32_t> base;
  Lines<uint8_t> shuffle;  // one line: [block][byte]
  Lines<int16_t> words;    // one line: [block][step][digit][word], weights in base 65536

  int rows = kRows;  // that one call resizes
  std::vector<Tile> tiles;
  Index tile_pairs = 0;  // in the widest tile
};

Blocks arrange_blocks(const Taps& taps, BlockShape shape);

// The other arrangement needs no shuffle at each step, because the lines are transposed first: a
// vector holds the same pair of pixels from each of kTransposedRows rows. A block is then one
// output, and its base counts vectors from its tile's start. Outputs go in fours, so `words` is
// [four][step][output][digit][word].
constexpr int kTransposedRows = 8;
constexpr Index kTransposedPixels = 16;  // of a line, that are transposed at once, in or out
Blocks arrange_transposed(const Taps& taps);

// One output row of the vertical integer pass. Rows come in pairs, the last maybe with weight 0.
struct Column {
  const uint8_t* const* rows;
  const int16_t* words;  // for each pair: both low words, then both high words
  Index pairs;
  int precision;
  bool wide;  // some weight needs more than 16 bits

  int16_t word(Index row, int digit) const { return words[row / 2 * 4 + 2 * digit + row % 2]; }
  int32_t both_words(Index pair, int digit) const {
    int32_t both;
    std::memcpy(&both, words + 4 * pair + 2 * digit, 4);
    return both;
  }
};

// A weight is low_word + 65536 * high_word, both signed.
inline int16_t low_word(int32_t weight) { return static_cast<int16_t>(weight); }
inline int16_t high_word(int32_t weight) {
  return static_cast<int16_t>((weight - low_word(weight)) / 65536);
}

// Memory that the next call will read, to be prefetched between this call's blocks.
struct Ahead {
  uintptr_t line[3 * kMaxFloatLanes];
  Index count, bytes;
};

struct BytePass {
  // 1 for planes. The transposed arrangement also reads 3 or 4, from the first line of each row.
  int pixel_bytes;
  uint8_t* const* out;
  int32_t* tile;  // [pair][channel][row]
  const Ahead& ahead;
  Backlog& backlog;
};

// A byte as a float: x * factor / divisor, each step rounded to float32.
struct Widening {
  float factor, divisor;
};

struct FloatPass {
  float* const* out;
  float* tile;
  Widening widening;
  const Ahead& ahead;
};

// One channel's output for each byte value, both as elements and as one table per byte of them.
struct ValueTable {
  alignas(64) uint8_t elements[256 * 4];
  alignas(64) uint8_t planes[4][256];
};

// (x - mean) * (high + low): a division by 1 / (high + low), at the price of two products.
struct Formula {
  float mean, high, low;
};

// (x * scale - mean) / deviation, each step rounded to float32.
struct Affine {
  float scale, mean, deviation;
};

// The published patches. A square's rows fill vectors and cache lines, and the other's fall short.
constexpr Index kSquare = 16, kShortArea = 14 * 14;

// Where one plane of a square patch is streamed to, in whole cache lines.
struct Square {
  Index stride;  // of the input's rows
  Index copies;  // how many times in a row it is written
  uint8_t* out;
  uintptr_t ahead;  // if not 0, as much memory from here on is prefetched as is read
};

// Loops that only move elements of one size.
struct Moves {
  void (*reverse)(void* line, Index n);
  // Writes each column of a packed tile as a run of kTurnLines elements, `stride` elements apart.
  void (*turn)(const void* tile, void* out, Index stride);
  // Writes n triples, with one element from each of the planes, which are `stride` elements apart.
  void (*interleave)(const void* planes, Index stride, Index n, void* out);
};

struct Kernels {
  const char* name;
  Blocks (*arrange)(const Taps&);
  // Splits n pixels of 3 or 4 bytes into three planes. Reads nothing past the last third byte.
  void (*deinterleave)(const uint8_t* pixels, int pixel_bytes, Index n, uint8_t* const* planes);
  // Resizes the three lines of each of `Blocks::rows` rows.
  void (*horizontal)(const Taps&, const Blocks&, const uint8_t* const* in, const BytePass&);
  void (*vertical)(const Column&, Index n, uint8_t* out);
  void (*look_up)(const uint8_t* in, Index n, const ValueTable&, int element_bytes, uint8_t* out);
  // Copies whole, aligned runs of 16 bytes past the cache; `fence` orders them before later stores.
  void (*stream)(uint8_t* out, const uint8_t* in, Index bytes);
  void (*fence)();

  // The rest come from generic_loops.h.
  Moves moves[3];  // for elements of 1, 2 and 4 bytes
  bool (*opaque)(const uint8_t* rgba, Index n);
  // Joins three planes into pixels of four bytes, the last of them 0.
  void (*pack_pixels)(const uint8_t* const* planes, Index n, uint8_t* out);
  void (*widen)(const uint8_t* in, Index n, Widening, float* out);
  // Clamps to 0..255 and rounds to the nearest even whole number.
  void (*round_to_levels)(const float* in, Index n, float* out);
  int float_lanes;
  // These resize float_lanes lines of each channel, given row by row. The second widens its bytes.
  void (*float_horizontal)(const Taps&, const float* const* in, const FloatPass&);
  void (*widening_horizontal)(const Taps&, const uint8_t* const* in, const FloatPass&);
  void (*float_vertical)(const Taps&, Index row, const float* const* rows, Index n, float* out);
  // `streaming` is for float32 alone, and needs `out` and its length to be multiples of 16 bytes.
  void (*float_finish)(const float* in, Index n, const Affine&, Element, uint8_t* out,
                       bool streaming);
  // Stands in for a look-up of float32, and is null where that is no gain.
  void (*evaluate)(const uint8_t* in, Index n, const Formula&, uint8_t* out, bool streaming);
  // These three stream a plane from where it lies. They are null where `stream` is.
  void (*copy_square)(const uint8_t* in, const Square&);
  void (*evaluate_square)(const uint8_t* in, const Formula&, const Square&);
  void (*finish_square)(const float* in, const Affine&, const Square&);
  // Streams kShortArea values, twice in a row. It too is null where `stream` is.
  void (*evaluate_twice)(const uint8_t* in, const Formula&, uint8_t* out);

  const Moves& moves_of(Index element_bytes) const { return moves[element_bytes / 2]; }
};

// Each is null where the build or the processor lacks the instruction set.
const Kernels* avx512_kernels();
const Kernels* avx2_kernels();
const Kernels* neon_kernels();
const Kernels* scalar_kernels();

// Those that this machine runs, fastest first.
std::vector<const Kernels*> available_kernels();

}  // namespace fastpatch
