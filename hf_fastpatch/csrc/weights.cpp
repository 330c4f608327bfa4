// The fixed-point weights of one axis, as torch and Pillow compute them. The order of every
// operation matters to the last bit.
#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "kernels.h"

namespace fastpatch {
namespace {

double sinc(double x) {
  const double angle = x * 3.14159265358979323846;
  return x == 0 ? 1 : std::sin(angle) / angle;
}

// A filter is known by its radius: the triangle, the Keys cubic with a = -0.5, and Lanczos.
double filter_value(int radius, double x) {
  if (x >= radius) return 0;
  if (radius == 1) return 1 - x;
  if (radius == 3) return sinc(x) * sinc(x / 3);
  return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : (((x - 5) * x + 8) * x - 4) * -0.5;
}

}  // namespace

Taps integer_taps(const Sampling& sampling) {
  const double scale = sampling.length / sampling.outputs, stretch = std::max(scale, 1.0);
  const double support = sampling.radius * stretch, step = 1 / stretch;
  const auto centre = [&](Index i) { return sampling.first + scale * (i + 0.5); };
  Taps taps;
  taps.inputs = sampling.inputs, taps.outputs = sampling.outputs;
  for (Index i = 0; i < taps.outputs; ++i) {
    const Index start = std::max<Index>(static_cast<Index>(centre(i) - support + 0.5), 0);
    const Index stop = std::min(static_cast<Index>(centre(i) + support + 0.5), taps.inputs);
    if (stop <= start) throw std::invalid_argument("an output lies outside the input");
    taps.start.push_back(static_cast<int32_t>(start));
    taps.count.push_back(static_cast<int32_t>(stop - start));
    taps.width = std::max(taps.width, stop - start);
  }

  std::vector<double> weights(taps.outputs * taps.width);
  double largest = 0;
  for (Index i = 0; i < taps.outputs; ++i) {
    double* const row = &weights[i * taps.width];
    double sum = 0;
    for (Index k = 0; k < taps.count[i]; ++k) {
      const double distance = (k + taps.start[i] - centre(i) + 0.5) * step;
      sum += row[k] = filter_value(sampling.radius, std::fabs(distance));
    }
    for (Index k = 0; k < taps.count[i]; ++k) largest = std::max(largest, row[k] /= sum);
  }

  const auto fits = [&](int precision) { return 0.5 + largest * (1 << precision) < (1 << 15); };
  while (taps.precision < 22 && (!sampling.in_16_bits || fits(taps.precision + 1))) {
    ++taps.precision;
  }
  const double unit = 1 << taps.precision;
  taps.weight.resize(weights.size());
  std::transform(weights.begin(), weights.end(), taps.weight.begin(), [=](double weight) {
    return static_cast<int32_t>(weight * unit + std::copysign(0.5, weight));
  });
  return taps;
}

}  // namespace fastpatch
