// Checks one instruction set against the scalar path on seeded random jobs. It needs no Python, so
// it also runs cross-compiled under an emulator. The Python tests tie the scalar path to upstream.
#include <algorithm>
#include <cstdio>
#include <cstring>
#include <random>
#include <string>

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

// Planar, packed or four-channel, perhaps reversed, in memory that ends with its last pixel.
Frame random_frame(int height, int width, bool floats, std::vector<uint8_t>& memory) {
  const Index size = floats ? 4 : 1, pixel = between(0, 1) ? 1 : between(3, 4);
  const Index channel = pixel == 1 ? height * width : 1, row = width * pixel;
  const Index count = 2 * channel + (height - 1) * row + (width - 1) * pixel + 1;
  memory.resize(count * size);
  const bool saturated = between(0, 1);
  for (Index i = 0; i < count; ++i) {
    const int value = saturated ? 255 * between(0, 1) : between(0, 255);
    const float real = value / 1.7f;
    if (floats) {
      std::memcpy(&memory[4 * i], &real, 4);
    } else {
      memory[i] = static_cast<uint8_t>(value);
    }
  }
  Frame frame{memory.data(), channel * size, row * size, pixel * size, 0, height, width};
  if (between(0, 3) == 0) frame.data += 2 * frame.channel_stride, frame.channel_stride *= -1;
  if (between(0, 3) == 0) frame.data += (height - 1) * frame.row_stride, frame.row_stride *= -1;
  return frame;
}

bool agrees_with_scalar(const Kernels* kernels) {
  Job job{};
  job.float_input = between(0, 2) == 0;
  job.element = static_cast<Element>(between(job.float_input ? 1 : 0, 3));
  const int patches[] = {1, 5, 14, 16, 17}, patch = patches[between(0, 4)], merge = between(1, 2);
  job.patch_height = job.patch_width = patch, job.merge = merge, job.temporal = between(1, 3);
  job.stop_band = between(1, 2), job.streaming = between(0, 1);

  const int height = static_cast<int>(job.stop_band) * patch * merge;
  const int width = between(1, 5) * patch * merge;
  const bool resizes = between(0, 5) > 0;
  const int source_height = resizes ? between(1, 4 * height) : height;
  const int source_width = resizes ? between(1, (1 << between(0, 5)) * width) : width;
  std::vector<std::vector<uint8_t>> pixels(between(1, static_cast<int>(job.temporal)));
  for (auto& memory : pixels) {
    job.frames.push_back(random_frame(source_height, source_width, job.float_input, memory));
  }

  // The second channel overflows float16, and the third reaches its subnormals.
  const Affine affine[3] = {{1, 122.7f, 68.5f}, {900, 3, 1}, {1e-6f, 0, 3}};
  std::vector<uint8_t> table(3 * 256 * 4);
  for (uint8_t& byte : table) byte = static_cast<uint8_t>(generator());
  job.values = job.float_input ? static_cast<const void*>(affine) : table.data();

  const Taps across = random_taps(source_width, width, job.float_input);
  const Axis down(random_taps(source_height, height, job.float_input), nullptr);
  const auto output_of = [&](const Kernels* chosen) {
    const Axis arranged(across, chosen);
    std::vector<uint8_t> out(3 * job.temporal * height * width * bytes_of(job.element));
    Job own = job;
    own.kernels = chosen, own.out = out.data();
    if (resizes) own.horizontal = &arranged, own.vertical = &down;
    run(own);
    return out;
  };
  return output_of(kernels) == output_of(scalar_kernels());
}

}  // namespace

// Arguments: the names of the instruction sets to check.
int main(int count, char** names) {
  constexpr unsigned kJobs = 2000;
  const std::vector<const Kernels*> available = available_kernels();
  for (int i = 1; i < count; ++i) {
    const auto named = [&](const Kernels* k) { return k->name == std::string(names[i]); };
    const auto found = std::find_if(available.begin(), available.end(), named);
    if (found == available.end()) return std::printf("%s is not available\n", names[i]), 1;
    for (unsigned seed = 0; seed < kJobs; ++seed) {
      generator.seed(seed);
      if (!agrees_with_scalar(*found))
        return std::printf("%s: job %u differs\n", names[i], seed), 1;
    }
    std::printf("%s equals scalar on %u jobs\n", names[i], kJobs);
  }
  return count < 2;
}
