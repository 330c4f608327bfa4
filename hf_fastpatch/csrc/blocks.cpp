// Rearranges horizontal taps for the shuffle-based kernels.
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

bool fit_windows(const std::vector<Span>& spans, int lanes, Blocks& blocks) {
  const Index outputs = static_cast<Index>(spans.size()), per_block = lanes / blocks.split;
  blocks.base.clear();
  for (Index first = 0; first < outputs; first += per_block) {
    Index low = spans[first].start, high = low;
    for (Index i = first; i < std::min(first + per_block, outputs); ++i) {
      low = std::min(low, spans[i].start);
      high = std::max(high, spans[i].start);
    }
    if (high - low + 4 * blocks.split > 4 * lanes) return false;
    blocks.base.push_back(static_cast<int32_t>(low));
  }
  return true;
}

Blocks shape_blocks(const Taps& taps, const std::vector<Span>& spans, int lanes) {
  Blocks blocks;
  blocks.precision = taps.precision;
  while (!fit_windows(spans, lanes, blocks)) blocks.split *= 2;
  Index most = 1;
  for (const Span& span : spans) most = std::max(most, span.count);
  const Index stride = 4 * blocks.split;
  blocks.count = static_cast<Index>(blocks.base.size());
  blocks.steps = (most + stride - 1) / stride;
  blocks.reach = *std::max_element(blocks.base.begin(), blocks.base.end()) +
                 (blocks.steps - 1) * stride + 4 * lanes;
  return blocks;
}

// Calls place(block, lane, offset in the window, step, four weights) for every lane and step.
template <class Place>
void for_each_quad(const std::vector<Span>& spans, const Blocks& blocks, int lanes, Place place) {
  Index block = 0;
  int lane = 0;
  for (const Span& span : spans) {
    for (int part = 0; part < blocks.split; ++part, ++lane) {
      const int offset = static_cast<int>(span.start - blocks.base[block]) + 4 * part;
      for (Index step = 0; step < blocks.steps; ++step) {
        const Index first = 4 * (step * blocks.split + part);
        int32_t quad[4];
        for (int k = 0; k < 4; ++k) quad[k] = first + k < span.count ? span.weight[first + k] : 0;
        place(block, lane, offset, step, quad);
      }
    }
    if (lane == lanes) lane = 0, ++block;
  }
}

}  // namespace

bool weights_within(const Taps& taps, int32_t low, int32_t high) {
  bool inside = true;
  for (int32_t weight : taps.weight) inside &= (weight >= low) & (weight <= high);
  return inside;
}

Blocks byte_blocks(const Taps& taps) {
  const std::vector<Span> spans = trimmed(taps);
  Blocks blocks = shape_blocks(taps, spans, 16);
  // Two signed bytes span -32896..32639, so torch's largest weights fit only when negated.
  const int digits = blocks.digits = weights_within(taps, -32639, 32896) ? 2 : 3;
  const Index steps = blocks.steps;
  blocks.shuffle.resize(blocks.count * 64);
  blocks.bytes.resize(blocks.count * steps * digits * 64);
  uint8_t* const shuffle = blocks.shuffle.data();
  int8_t* const bytes = blocks.bytes.data();
  for_each_quad(spans, blocks, 16, [=](Index block, int lane, int offset, Index step, int32_t* w) {
    int8_t* out = bytes + (block * steps + step) * digits * 64 + 4 * lane;
    for (int k = 0; k < 4; ++k) {
      shuffle[block * 64 + 4 * lane + k] = static_cast<uint8_t>(offset + k);
      // Adding 128 to every digit makes them plain bytes of one number.
      const uint32_t biased = static_cast<uint32_t>(0x808080 - w[k]) ^ 0x808080u;
      for (int d = 0; d < digits; ++d) out[d * 64 + k] = static_cast<int8_t>(biased >> (8 * d));
    }
  });
  return blocks;
}

Blocks word_blocks(const Taps& taps) {
  const std::vector<Span> spans = trimmed(taps);
  Blocks blocks = shape_blocks(taps, spans, 4);
  const int digits = blocks.digits = weights_within(taps, INT16_MIN, INT16_MAX) ? 1 : 2;
  const Index steps = blocks.steps;
  blocks.shuffle.assign(blocks.count * 32, 0x80);  // 0x80 selects zero, which widens to 16 bits
  blocks.words.resize(blocks.count * steps * digits * 16);
  uint8_t* const shuffle = blocks.shuffle.data();
  int16_t* const words = blocks.words.data();
  for_each_quad(spans, blocks, 4, [=](Index block, int lane, int offset, Index step, int32_t* w) {
    int16_t* out = words + (block * steps + step) * digits * 16;
    for (int k = 0; k < 4; ++k) {
      const int word = k / 2 * 8 + 2 * lane + k % 2;
      shuffle[block * 32 + 2 * word] = static_cast<uint8_t>(offset + k);
      out[word] = low_word(w[k]);
      if (digits == 2) out[16 + word] = high_word(w[k]);
    }
  });
  return blocks;
}

}  // namespace fastpatch
