// Rearranges horizontal taps for the vector kernels.
#include <algorithm>

#include "kernels.h"

namespace fastpatch {
namespace {

// Taps without the zero weights at their ends, which often saves a whole step.
struct Span {
  Index start, count;
  const int32_t* weight;
};

std::vector<Span> trimmed(const Taps& taps) {
  std::vector<Span> spans(taps.outputs);
  for (Index i = 0; i < taps.outputs; ++i) {
    Span span{taps.start[i], taps.count[i], &taps.weight[i * taps.width]};
    while (span.count > 1 && span.weight[span.count - 1] == 0) --span.count;
    while (span.count > 1 && span.weight[0] == 0) ++span.start, ++span.weight, --span.count;
    spans[i] = span;
  }
  return spans;
}

bool fit_windows(const std::vector<Span>& spans, BlockShape shape, Blocks& blocks) {
  const Index outputs = static_cast<Index>(spans.size()), per_block = shape.lanes / blocks.split;
  blocks.base.clear(), blocks.spread = 0;
  for (Index first = 0; first < outputs; first += per_block) {
    Index low = spans[first].start, high = low;
    for (Index i = first; i < std::min(first + per_block, outputs); ++i) {
      low = std::min(low, spans[i].start);
      high = std::max(high, spans[i].start);
    }
    blocks.spread = std::max(blocks.spread, high - low);
    blocks.base.push_back(static_cast<int32_t>(low));
  }
  return blocks.spread + 2 * blocks.split * shape.steps_per_window <= shape.window_bytes;
}

Blocks shape_blocks(const Taps& taps, const std::vector<Span>& spans, BlockShape shape) {
  Blocks blocks;
  blocks.precision = taps.precision;
  while (!fit_windows(spans, shape, blocks)) blocks.split *= 2;
  Index most = 1;
  for (const Span& span : spans) most = std::max(most, span.count);
  const Index stride = 2 * blocks.split;
  while (blocks.base.size() % blocks.split) blocks.base.push_back(blocks.base.back());
  blocks.count = static_cast<Index>(blocks.base.size());
  blocks.steps = (most + stride - 1) / stride;
  blocks.reach = *std::max_element(blocks.base.begin(), blocks.base.end()) +
                 (blocks.steps - 1) * stride + shape.window_bytes;
  return blocks;
}

}  // namespace

bool weights_within(const Taps& taps, int32_t low, int32_t high) {
  int outside = 0;
  for (int32_t weight : taps.weight) outside |= (weight < low) | (weight > high);
  return !outside;
}

Blocks arrange_blocks(const Taps& taps, BlockShape shape) {
  const std::vector<Span> spans = trimmed(taps);
  Blocks blocks = shape_blocks(taps, spans, shape);
  const int digits = blocks.digits = weights_within(taps, INT16_MIN, INT16_MAX) ? 1 : 2;
  const int split = blocks.split, per_digit = 2 * shape.lanes;
  blocks.shuffle = {1, blocks.count * 4 * shape.lanes};
  std::fill_n(blocks.shuffle[0], blocks.count * 4 * shape.lanes, 0x80);  // a word's high zero
  blocks.words = {1, blocks.count * blocks.steps * digits * per_digit};
  Index block = 0;
  int lane = 0;
  for (const Span& span : spans) {
    uint8_t* const shuffle = &blocks.shuffle[0][4 * (block * shape.lanes + lane)];
    int16_t* words = &blocks.words[0][block * blocks.steps * digits * per_digit + 2 * lane];
    const Index offset = span.start - blocks.base[block];
    for (int k = 0; k < 2 * split; ++k) shuffle[2 * k] = static_cast<uint8_t>(offset + k);
    for (Index tap = 0, k = 0; tap < span.count; ++tap) {
      words[k] = low_word(span.weight[tap]);
      if (digits == 2) words[per_digit + k] = high_word(span.weight[tap]);
      if (++k == 2 * split && tap + 1 < span.count) k = 0, words += digits * per_digit;
    }
    if ((lane += split) == shape.lanes) lane = 0, ++block;
  }
  return blocks;
}

Blocks arrange_transposed(const Taps& taps) {
  constexpr Index kPairsAtOnce = kTransposedPixels / 2;
  constexpr Index kPairsInCache = 128;  // a tile of this many fills a third of a 32 KB cache
  const std::vector<Span> spans = trimmed(taps);
  Blocks blocks;
  blocks.rows = kTransposedRows, blocks.precision = taps.precision;
  const int digits = blocks.digits = weights_within(taps, INT16_MIN, INT16_MAX) ? 1 : 2;
  for (const Span& span : spans) {
    blocks.base.push_back(static_cast<int32_t>(span.start / 2));
    blocks.steps = std::max(blocks.steps, (span.start % 2 + span.count + 1) / 2);
  }
  while (blocks.base.size() % kTransposedPixels) blocks.base.push_back(blocks.base.back());
  blocks.count = static_cast<Index>(blocks.base.size());

  const Index per_step = 4 * digits * 2;
  blocks.words = {1, blocks.count / 4 * blocks.steps * per_step};
  for (Index i = 0; i < taps.outputs; ++i) {
    int16_t* const first = blocks.words[0] + i / 4 * blocks.steps * per_step + i % 4 * digits * 2;
    for (Index tap = 0, k = spans[i].start % 2; tap < spans[i].count; ++tap, ++k) {
      int16_t* const word = first + k / 2 * per_step + k % 2;
      word[0] = low_word(spans[i].weight[tap]);
      if (digits == 2) word[2] = high_word(spans[i].weight[tap]);
    }
  }

  for (Index i = 0; i < blocks.count; i += kTransposedPixels) {
    const auto [low, high] =
        std::minmax_element(blocks.base.begin() + i, blocks.base.begin() + i + kTransposedPixels);
    const Index left = *low, right = *high + blocks.steps;
    if (i == 0 || left < blocks.tiles.back().first_pair ||
        right - blocks.tiles.back().first_pair > kPairsInCache) {
      blocks.tiles.push_back({i, i, left, left});
    }
    Tile& tile = blocks.tiles.back();
    tile.stop_output += kTransposedPixels;
    while (tile.stop_pair < right) tile.stop_pair += kPairsAtOnce;
    blocks.tile_pairs = std::max(blocks.tile_pairs, tile.stop_pair - tile.first_pair);
    blocks.reach = std::max(blocks.reach, 2 * tile.stop_pair);
    for (Index k = i; k < i + kTransposedPixels; ++k) {
      blocks.base[k] = static_cast<int32_t>(3 * (blocks.base[k] - tile.first_pair));
    }
  }
  return blocks;
}

}  // namespace fastpatch
