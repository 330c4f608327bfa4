// Checks one instruction set against the scalar path on seeded random jobs. It needs no Python, so
// it also runs cross-compiled under an emulator. The Python tests tie the scalar path to upstream.
#include <algorithm>
#include <cstdio>
#include <cstring>
#include <deque>
#include <random>
#include <string>
#include <tuple>

#include "../hf_fastpatch/csrc/driver.h"

using namespace fastpatch;

namespace {

std::mt19937 generator;

int between(int low, int high) { return low + static_cast<int>(generator() % (high - low + 1)); }

// Weights are arbitrary, with negative lobes and sums around one, so that both clamps matter.
Taps random_taps(int inputs, int outputs, bool floats) {
  Taps taps;
  taps.inputs = inputs, taps.outputs = outputs;
  const int width = std::min(inputs, between(1, 4) * std::max(1, inputs / outputs) + between(0, 1));
  taps.width = width;
  taps.precision = between(0, 1) ? between(12, 15) : 22;
  for (int i = 0; i < outputs; ++i) {
    const int first = static_cast<int>((2 * Index{i} + 1) * inputs / (2 * outputs)) - width / 2;
    const int start = std::max(first, 0), count = std::min(first + width, inputs) - start;
    taps.start.push_back(start), taps.count.push_back(count);
    if (floats) taps.fused_from.push_back(between(1, count));
    for (int k = 0; k < width; ++k) {
      const float weight = k < count ? between(-700, 1900) / (1000.f * count) : 0;
      if (floats) {
        taps.float_weight.push_back(weight);
      } else {
        taps.weight.push_back(static_cast<int32_t>(weight * (1 << taps.precision)));
      }
    }
  }
  return taps;
}

using Memory = std::deque<std::vector<uint8_t>>;

// Planar or packed, perhaps turned or reversed, in memory that ends with its last pixel.
Part random_part(Index channels, Index height, Index width, bool floats, Memory& memory) {
  const bool turned = between(0, 3) == 0, saturated = between(0, 1);
  const Index size = floats ? 4 : 1;
  const Index step = between(0, 1) ? 1 : std::max<Index>(channels, between(3, 4));
  const Index channel = step == 1 ? height * width : 1;
  const Index row = turned ? step : width * step, pixel = turned ? height * step : step;
  const Index count = (channels - 1) * channel + (height - 1) * row + (width - 1) * pixel + 1;
  std::vector<uint8_t>& bytes = memory.emplace_back(count * size);
  const bool opaque = channels == 4 && between(0, 1);
  for (Index i = 0; i < count; ++i) {
    const int value = saturated ? 255 * between(0, 1) : between(0, 255);
    const float real = value / 1.7f;
    if (floats) {
      std::memcpy(&bytes[4 * i], &real, 4);
    } else {
      bytes[i] = static_cast<uint8_t>(opaque && i % 4 == 3 ? 255 : value);
    }
  }
  Part part{bytes.data(), channel * size, row * size, pixel * size, 0, 0, height, width};
  const auto maybe_reverse = [&](Index& stride, Index length) {
    if (between(0, 3) == 0) part.data += (length - 1) * stride, stride *= -1;
  };
  maybe_reverse(part.channel_stride, channels);
  maybe_reverse(part.row_stride, height);
  maybe_reverse(part.pixel_stride, width);
  return part;
}

Frame random_frame(int height, int width, bool floats, const uint8_t* blend, Memory& memory) {
  Frame frame{{}, height, width, floats, floats || between(0, 3) ? nullptr : blend};
  const bool side_by_side = between(0, 1);
  for (int done = 0, length = side_by_side ? width : height; done < length;) {
    const int side = between(0, 2) ? length - done : between(1, length - done);
    Part part = random_part(frame.blend ? 4 : 3, side_by_side ? height : side,
                            side_by_side ? side : width, floats, memory);
    (side_by_side ? part.left : part.top) = done;
    frame.parts.push_back(part);
    done += side;
  }
  return frame;
}

bool agrees_with_scalar(const Kernels* kernels, const uint8_t* noise) {
  const bool float_frames = between(0, 3) == 0;
  const float divisor = float_frames || between(0, 3) ? 0.f : between(0, 1) ? 1.f : 255.f;
  const float factor = float_frames || divisor != 0 || between(0, 5) ? 0.f : 1 / 255.f;
  const bool floats = float_frames || divisor != 0 || factor != 0;
  BandJob job{};
  job.element = static_cast<Element>(between(floats ? 1 : 0, 3));
  const int patches[] = {1, 5, 14, 16, 17}, patch = patches[between(0, 4)], merge = between(1, 2);
  job.channels_last = between(0, 3) == 0;
  job.patch = patch, job.merge = merge, job.temporal = job.channels_last ? 1 : between(1, 3);
  job.stop_band = between(1, 2), job.streaming = between(0, 1);

  const int canvas_height = static_cast<int>(job.stop_band) * patch * merge;
  const int canvas_width = between(1, 5) * patch * merge;
  job.canvas_width = canvas_width;
  const int height = between(0, 2) ? canvas_height : between(1, canvas_height);
  const int width = between(0, 2) ? canvas_width : between(1, canvas_width);
  const bool resizes = between(0, 5) > 0;
  const int source_height = resizes ? between(1, 4 * height) : height;
  const int source_width = resizes ? between(1, (1 << between(0, 5)) * width) : width;
  Memory memory;
  for (int left = between(1, static_cast<int>(job.temporal)); left > 0; --left) {
    job.frames.push_back(random_frame(source_height, source_width, float_frames, noise, memory));
  }

  // The second channel overflows float16, and the third reaches its subnormals.
  const Affine affine[3] = {{1, 122.7f, 68.5f}, {900, 3, 1}, {1e-6f, 0, 3}};
  job.values = floats ? static_cast<const void*>(affine) : noise;

  const Taps across = random_taps(source_width, width, floats);
  const Axis down(random_taps(source_height, height, floats), nullptr);
  const auto outputs_of = [&](const Kernels* chosen) {
    const Axis arranged(across, chosen);
    const Resize resize{chosen, resizes ? &arranged : nullptr, resizes ? &down : nullptr, divisor,
                        factor};
    std::vector<uint8_t> bands(3 * job.temporal * canvas_height * canvas_width *
                               bytes_of(job.element));
    BandJob own = job;
    own.resize = resize, own.out = bands.data();
    run(own);
    const Index row_bytes = 4 * width, plane_bytes = height * row_bytes;
    std::vector<uint8_t> rows((floats ? 3 : 1) * plane_bytes);
    run(RowJob{resize, job.frames[0], 0, height, rows.data(), floats ? plane_bytes : 1, row_bytes,
               job.streaming});
    std::vector<uint8_t> planes(bands.size() / job.temporal, 7);
    const Output output{job.element, job.values, planes.data(), job.streaming};
    run(PlaneJob{output, resize, job.frames[0], canvas_height, canvas_width, 0, canvas_height});
    return std::tuple(bands, rows, planes);
  };
  return outputs_of(kernels) == outputs_of(scalar_kernels());
}

}  // namespace

// Arguments: the names of the instruction sets to check.
int main(int count, char** names) {
  constexpr unsigned kJobs = 2000;
  const std::vector<const Kernels*> available = available_kernels();
  // Serves as the table of values and as the blend table, in which an alpha of 255 changes nothing.
  std::vector<uint8_t> noise(256 * 256);
  for (int i = 0; i < 256 * 256; ++i)
    noise[i] = static_cast<uint8_t>(i < 255 * 256 ? generator() : i);
  for (int i = 1; i < count; ++i) {
    const auto named = [&](const Kernels* k) { return k->name == std::string(names[i]); };
    const auto found = std::find_if(available.begin(), available.end(), named);
    if (found == available.end()) return std::printf("%s is not available\n", names[i]), 1;
    for (unsigned seed = 0; seed < kJobs; ++seed) {
      generator.seed(seed);
      if (!agrees_with_scalar(*found, noise.data()))
        return std::printf("%s: job %u differs\n", names[i], seed), 1;
    }
    std::printf("%s equals scalar on %u jobs\n", names[i], kJobs);
  }
  return count < 2;
}
