// Rearranges horizontal taps for the shuffle-based kernels.
#include <algorithm>

#include "kernels.h"

namespace fastpatch {
namespace {

// What one step of a kernel takes in.
struct Shape {
  int lanes, taps_per_lane, window_bytes;
};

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

bool fit_windows(const std::vector<Span>& spans, Shape shape, Blocks& blocks) {
  const Index outputs = static_cast<Index>(spans.size()), per_block = shape.lanes / blocks.split;
  blocks.base.clear();
  for (Index first = 0; first < outputs; first += per_block) {
    Index low = spans[first].start, high = low;
    for (Index i = first; i < std::min(first + per_block, outputs); ++i) {
      low = std::min(low, spans[i].start);
      high = std::max(high, spans[i].start);
    }
    if (high - low + shape.taps_per_lane * blocks.split > shape.window_bytes) return false;
    blocks.base.push_back(static_cast<int32_t>(low));
  }
  return true;
}

Blocks shape_blocks(const Taps& taps, const std::vector<Span>& spans, Shape shape) {
  Blocks blocks;
  blocks.precision = taps.precision;
  while (!fit_windows(spans, shape, blocks)) blocks.split *= 2;
  Index most = 1;
  for (const Span& span : spans) most = std::max(most, span.count);
  const Index stride = shape.taps_per_lane * blocks.split;
  blocks.count = static_cast<Index>(blocks.base.size());
  blocks.steps = (most + stride - 1) / stride;
  blocks.reach = *std::max_element(blocks.base.begin(), blocks.base.end()) +
                 (blocks.steps - 1) * stride + shape.window_bytes;
  return blocks;
}

// Fills in the shuffles, and calls place(row, weights) with the weights of each step of each block.
template <int TapsPerLane, class Place>
void for_each_step(const std::vector<Span>& spans, int lanes, Blocks& blocks, Place place) {
  const Index outputs = static_cast<Index>(spans.size()), steps = blocks.steps;
  const int split = blocks.split, per_block = lanes / split, per_step = TapsPerLane * lanes;
  // Each lane's bytes are spread over its 32 bits. 0x80 selects the zeros between them.
  blocks.shuffle.assign(blocks.count * 4 * lanes, 0x80);
  uint8_t* shuffle = blocks.shuffle.data();
  std::vector<int32_t> weights(steps * per_step);
  for (Index block = 0; block < blocks.count; ++block) {
    const Index base = blocks.base[block];
    for (int lane = 0, i = 0; i < per_block; ++i) {
      const Index output = block * per_block + i;
      const Span span = output < outputs ? spans[output] : Span{base, 0, nullptr};
      for (int part = 0; part < split; ++part, ++lane, shuffle += 4) {
        Index tap = TapsPerLane * part;
        for (int k = 0; k < TapsPerLane; ++k) {
          shuffle[k * 4 / TapsPerLane] = static_cast<uint8_t>(span.start - base + tap + k);
        }
        for (Index step = 0; step < steps; ++step, tap += TapsPerLane * split) {
          int32_t* const own = &weights[step * per_step + TapsPerLane * lane];
          for (int k = 0; k < TapsPerLane; ++k)
            own[k] = tap + k < span.count ? span.weight[tap + k] : 0;
        }
      }
    }
    for (Index step = 0; step < steps; ++step)
      place(block * steps + step, &weights[step * per_step]);
  }
}

}  // namespace

bool weights_within(const Taps& taps, int32_t low, int32_t high) {
  int outside = 0;
  for (int32_t weight : taps.weight) outside |= (weight < low) | (weight > high);
  return !outside;
}

Blocks byte_blocks(const Taps& taps) {
  const std::vector<Span> spans = trimmed(taps);
  Blocks blocks = shape_blocks(taps, spans, {16, 4, 64});
  // Two signed bytes span -32896..32639, so torch's largest weights fit only when negated.
  const int digits = blocks.digits = weights_within(taps, -32639, 32896) ? 2 : 3;
  blocks.bytes.resize(blocks.count * blocks.steps * digits * 64);
  int8_t* const bytes = blocks.bytes.data();
  for_each_step<4>(spans, 16, blocks, [=](Index row, const int32_t* weights) {
    for (int d = 0; d < digits; ++d) {
      int8_t* __restrict const out = bytes + (row * digits + d) * 64;
      for (int i = 0; i < 64; ++i) {
        // Adding 128 to every digit makes them plain bytes of one number.
        const uint32_t biased = static_cast<uint32_t>(0x808080 - weights[i]) ^ 0x808080u;
        out[i] = static_cast<int8_t>(biased >> (8 * d));
      }
    }
  });
  return blocks;
}

Blocks word_blocks(const Taps& taps, int lanes) {
  const std::vector<Span> spans = trimmed(taps);
  Blocks blocks = shape_blocks(taps, spans, {lanes, 2, 16});
  const int digits = blocks.digits = weights_within(taps, INT16_MIN, INT16_MAX) ? 1 : 2;
  const int per_step = 2 * lanes;
  blocks.words.resize(blocks.count * blocks.steps * digits * per_step);
  int16_t* const words = blocks.words.data();
  for_each_step<2>(spans, lanes, blocks, [=](Index row, const int32_t* weights) {
    int16_t* const out = words + row * digits * per_step;
    std::transform(weights, weights + per_step, out, low_word);
    if (digits == 2) std::transform(weights, weights + per_step, out + per_step, high_word);
  });
  return blocks;
}

}  // namespace fastpatch
