// Loops that every instruction set compiles for itself. Include this inside the set's target region
// and anonymous namespace, after `struct Floats`, which wraps its float vector.

template <class T>
void look_up_each(const uint8_t* in, Index n, const ValueTable& table, uint8_t* out) {
  for (Index i = 0; i < n; i += 8) {
    uint8_t keys[8];
    std::memcpy(keys, in + i, 8);
    for (int k = 0; k < 8; ++k) {
      std::memcpy(out + (i + k) * sizeof(T), table.elements + keys[k] * sizeof(T), sizeof(T));
    }
  }
}

void look_up_scalar(const uint8_t* in, Index n, const ValueTable& table, int element_bytes,
                    uint8_t* out) {
  if (element_bytes == 4) return look_up_each<uint32_t>(in, n, table, out);
  look_up_each<uint16_t>(in, n, table, out);
}

void deinterleave_tail(const uint8_t* pixels, int pixel_bytes, Index from, Index n,
                       uint8_t* const* planes) {
  for (int c = 0; c < 3; ++c) {
    uint8_t* plane = planes[c];
    for (Index x = from; x < n; ++x) plane[x] = pixels[x * pixel_bytes + c];
  }
}

template <class T>
void reverse(void* line, Index n) {
  T* __restrict const front = static_cast<T*>(line);
  T* __restrict const back = front + (n + 1) / 2;
  for (Index i = 0, half = n / 2; i < half; ++i) {
    const T first = front[i];
    front[i] = back[half - 1 - i];
    back[half - 1 - i] = first;
  }
}

template <Index N, class T>
FASTPATCH_INLINE void perfect_shuffle(const T* __restrict in, T* __restrict out) {
  for (Index i = 0; i < N / 2; ++i) out[2 * i] = in[i], out[2 * i + 1] = in[N / 2 + i];
}

// Each perfect shuffle moves one of the four bits of an element's line number to the low end.
template <class T>
void turn(const void* tile, void* out, Index stride) {
  constexpr Index kColumns = kTurnBytes / sizeof(T), kCount = kTurnLines * kColumns;
  alignas(64) T odd[kCount], even[kCount];
  perfect_shuffle<kCount>(static_cast<const T*>(tile), odd);
  perfect_shuffle<kCount>(odd, even);
  perfect_shuffle<kCount>(even, odd);
  perfect_shuffle<kCount>(odd, even);
  for (Index i = 0; i < kColumns; ++i) {
    std::memcpy(static_cast<T*>(out) + i * stride, even + i * kTurnLines, kTurnLines * sizeof(T));
  }
}

template <class T>
void interleave(const void* planes, Index stride, Index n, void* triples) {
  const T* __restrict const in = static_cast<const T*>(planes);
  T* __restrict const out = static_cast<T*>(triples);
  for (Index i = 0; i < n; ++i) {
    for (int c = 0; c < 3; ++c) out[3 * i + c] = in[c * stride + i];
  }
}

template <class T>
constexpr Moves kMoves = {reverse<T>, turn<T>, interleave<T>};

bool opaque(const uint8_t* rgba, Index n) {
  uint32_t common = ~0u;
  for (Index i = 0; i < n; ++i) {
    uint32_t pixel;
    std::memcpy(&pixel, rgba + 4 * i, 4);
    common &= pixel;
  }
  uint8_t channels[4];
  std::memcpy(channels, &common, 4);
  return channels[3] == 255;
}

void pack_pixels(const uint8_t* const* planes, Index n, uint8_t* __restrict out) {
  const uint8_t *const red = planes[0], *const green = planes[1], *const blue = planes[2];
  for (Index i = 0; i < n; ++i) {
    const uint32_t pixel = red[i] | green[i] << 8 | blue[i] << 16;  // little-endian
    std::memcpy(out + 4 * i, &pixel, 4);
  }
}

void widen(const uint8_t* __restrict in, Index n, Widening widening, float* __restrict out) {
  if (widening.divisor == 1) {
    for (Index i = 0; i < n; ++i) out[i] = in[i] * widening.factor;
  } else {
    for (Index i = 0; i < n; ++i) out[i] = in[i] * widening.factor / widening.divisor;
  }
}

void round_to_levels(const float* __restrict in, Index n, float* __restrict out) {
  // Adding 1.5 * 2**23 rounds, and leaves the whole number in the low bits.
  constexpr float kShift = 12582912.f;
  constexpr int32_t kZero = 0x4B400000, kTop = kZero + 255;
  for (Index i = 0; i < n; ++i) {
    const float shifted = in[i] + kShift;
    int32_t bits;
    std::memcpy(&bits, &shifted, 4);
    bits = bits < kZero ? kZero : bits > kTop ? kTop : bits;
    std::memcpy(out + i, &bits, 4);
  }
  // In the same loop, GCC would branch around this for clamped values, and not vectorise.
  for (Index i = 0; i < n; ++i) out[i] -= kShift;
}

using FloatVector = Floats::Vector;
constexpr int kLanes = Floats::kLanes;

template <int N>
FASTPATCH_INLINE void add_products(const float* line, float weight, FloatVector* sums) {
  for (int j = 0; j < N; ++j) {
    sums[j] =
        Floats::add(sums[j], Floats::mul(Floats::load(line + j * kLanes), Floats::all(weight)));
  }
}

// N weighted sums in torch's order; tap k of sum j is at lines(k) + j * kLanes.
template <int N, class Lines>
FASTPATCH_INLINE void weighted_sums(const Taps& taps, Index i, Lines lines, FloatVector* out) {
  FloatVector sums[N];
  const float* weights = &taps.float_weight[i * taps.width];
  const Index fused_from = taps.fused_from[i], count = taps.count[i];
  for (int j = 0; j < N; ++j) {
    sums[j] = Floats::mul(Floats::load(lines(0) + j * kLanes), Floats::all(weights[0]));
  }
  Index k = 1;
  for (; k + 4 <= fused_from; k += 4) {
    for (int step = 0; step < 4; ++step) add_products<N>(lines(k + step), weights[k + step], sums);
  }
  for (; k < fused_from; ++k) add_products<N>(lines(k), weights[k], sums);
  for (; k < count; ++k) {
    const FloatVector weight = Floats::all(weights[k]);
    for (int j = 0; j < N; ++j) {
      sums[j] = Floats::fma(Floats::load(lines(k) + j * kLanes), weight, sums[j]);
    }
  }
  for (int j = 0; j < N; ++j) out[j] = sums[j];
}

template <int Channels>
struct TileColumns {
  const float* first;
  const float* operator()(Index k) const { return first + k * Channels * kLanes; }
};

struct RingRows {
  const float* const* rows;
  Index x;
  const float* operator()(Index k) const { return rows[k] + x; }
};

// These make a vector of each column from `left` to `right` of one channel's lines.
template <int Channels>
FASTPATCH_INLINE void to_columns(const float* const* in, Index left, Index right, Widening,
                                 float* tile, NextLines& next) {
  for (Index x = left; x < right; x += kLanes) {
    FloatVector square[kLanes];
    for (int r = 0; r < kLanes; ++r) square[r] = Floats::load(in[3 * r] + x);
    Floats::transpose(square);
    for (int r = 0; r < kLanes; ++r, tile += Channels * kLanes) Floats::store(tile, square[r]);
    next.step();
  }
}

// Bytes are transposed four to a lane, and then taken apart.
template <int Channels>
FASTPATCH_INLINE void to_columns(const uint8_t* const* in, Index left, Index right,
                                 Widening widening, float* tile, NextLines& next) {
  const FloatVector factor = Floats::all(widening.factor), divisor = Floats::all(widening.divisor);
  const bool divides = widening.divisor != 1;
  for (Index x = left; x < right; x += 4 * kLanes) {
    FloatVector square[kLanes];
    for (int r = 0; r < kLanes; ++r) std::memcpy(&square[r], in[3 * r] + x, sizeof(FloatVector));
    Floats::transpose(square);
    for (int r = 0; r < kLanes && x + 4 * r < right; ++r) {
      for (int k = 0; k < 4; ++k, tile += Channels * kLanes) {
        const FloatVector column = Floats::mul(Floats::byte_of(square[r], k), factor);
        Floats::store(tile, divides ? Floats::div(column, divisor) : column);
      }
      if (r % 4 == 0) next.step();
    }
  }
}

// The order of a sum differs from one output to the next, so a vector runs down kLanes lines
// instead of along one: transpose a tile, sum, and transpose back.
template <int Channels, class In>
FASTPATCH_INLINE void resize_channels(const Taps& taps, const In* const* in, float* const* out,
                                      const FloatPass& pass, NextLines& next) {
  float* const tile = pass.tile;
  for (Index first = 0; first < taps.outputs; first += kFloatTile) {
    const Index stop = first + kFloatTile < taps.outputs ? first + kFloatTile : taps.outputs;
    const Index left = taps.start[first] / kLanes * kLanes;
    const Index right = taps.start[stop - 1] + taps.count[stop - 1];
    for (int c = 0; c < Channels; ++c) {
      to_columns<Channels>(in + c, left, right, pass.widening, tile + c * kLanes, next);
    }
    for (Index x = first; x < stop; x += kLanes) {
      FloatVector sums[kLanes][Channels];
      for (int r = 0; r < kLanes; ++r) {
        const Index i = x + r < stop ? x + r : stop - 1;
        const TileColumns<Channels> columns{tile + (taps.start[i] - left) * Channels * kLanes};
        weighted_sums<Channels>(taps, i, columns, sums[r]);
        next.step();
      }
      for (int c = 0; c < Channels; ++c) {
        FloatVector square[kLanes];
        for (int r = 0; r < kLanes; ++r) square[r] = sums[r][c];
        Floats::transpose(square);
        for (int r = 0; r < kLanes; ++r) Floats::store(out[3 * r + c] + x, square[r]);
      }
    }
  }
}

template <class In>
void float_horizontal(const Taps& taps, const In* const* in, const FloatPass& pass) {
  // Channels share each load of a weight, unless so many lines at once would overflow the cache.
  constexpr int kTogether = sizeof(In) * kLanes > 32 ? 1 : 3;
  uintptr_t lines[3 * kLanes];
  for (int i = 0; i < 3 * kLanes; ++i) {
    const int c = i / kLanes + kTogether, r = i % kLanes;
    lines[i] =
        c < 3 ? reinterpret_cast<uintptr_t>(in[3 * r + c]) : pass.ahead.line[(c - 3) * kLanes + r];
  }
  const Index steps =
      3 / kTogether * taps.outputs + 3 * taps.inputs / (sizeof(In) == 4 ? kLanes : 16);
  NextLines next(lines, 3 * kLanes, pass.ahead.bytes, steps);
  for (int c = 0; c < 3; c += kTogether)
    resize_channels<kTogether>(taps, in + c, pass.out + c, pass, next);
}

void float_vertical(const Taps& taps, Index row, const float* const* rows, Index n, float* out) {
  for (Index x = 0; x < n; x += 4 * kLanes) {
    FloatVector sums[4];
    weighted_sums<4>(taps, row, RingRows{rows, x}, sums);
    for (int j = 0; j < 4; ++j) Floats::store(out + x + j * kLanes, sums[j]);
  }
}

// Writes make(i), the vector of floats from i on, for all i < n.
template <class Floats, class Make>
FASTPATCH_INLINE void write_floats(const Make make, Index n, uint8_t* bytes, bool streaming) {
  float* const out = reinterpret_cast<float*>(bytes);
  if constexpr (Floats::kStreams) {
    if (streaming) {
      const Index to_aligned = (0 - reinterpret_cast<uintptr_t>(out)) / 4 % kLanes;
      Index i = to_aligned < n ? to_aligned : n;
      if (i) Floats::stream_first(out, make(0), i);
      for (; i + kLanes <= n; i += kLanes) Floats::stream(out + i, make(i));
      if (i < n) Floats::stream_first(out + i, make(i), n - i);
      return;
    }
  }
  for (Index i = 0; i < n; i += kLanes) Floats::store(out + i, make(i));
}

// Each of `Lines` cache lines is made once, and streamed to every copy.
template <class Floats, int Lines, class Make>
FASTPATCH_INLINE void stream_lines(const Make make, const Square square, Index copies) {
  constexpr int kCount = 16 / kLanes, kRowsPerLine = kSquare / Lines;
  constexpr Index kBytesRead = kRowsPerLine * kSquare * sizeof(*make.in);
  float* out = reinterpret_cast<float*>(square.out);
  for (Index i = 0; i < Lines; ++i, out += 16) {
    if (square.ahead) prefetch(square.ahead + i * kBytesRead);
    FloatVector line[kCount];
    for (int j = 0; j < kCount; ++j) {
      line[j] = make(Lines == kSquare ? i * square.stride + j * kLanes : 16 * i + j * kLanes);
    }
    for (Index copy = 0; copy < copies; ++copy) {
      for (int j = 0; j < kCount; ++j)
        Floats::stream(out + 16 * Lines * copy + j * kLanes, line[j]);
    }
  }
}

template <class Floats, int Lines = kSquare, class Make>
FASTPATCH_INLINE void stream_square(const Make make, const Square& square) {
  if constexpr (Floats::kStreams) {
    if (square.copies == 1) return stream_lines<Floats, Lines>(make, square, 1);
    if (square.copies == 2) return stream_lines<Floats, Lines>(make, square, 2);
    stream_lines<Floats, Lines>(make, square, square.copies);
  }
}

// Four floats' worth of bytes from each row.
template <class Floats>
struct Gathered {
  const uint8_t* in;
  Index stride;
  FloatVector operator()(Index i) const { return Floats::load_rows(in + i / 4 * stride, stride); }
};

void copy_square(const uint8_t* in, const Square& square) {
  stream_square<Floats, kSquare / 4>(Gathered<Floats>{in, square.stride}, square);
}

struct Finished {
  Finished(const float* floats, const Affine& affine)
      : in(floats),
        scale(Floats::all(affine.scale)),
        mean(Floats::all(affine.mean)),
        deviation(Floats::all(affine.deviation)) {}
  const float* in;
  FloatVector scale, mean, deviation;
  FloatVector operator()(Index i) const {
    return Floats::div(Floats::sub(Floats::mul(Floats::load(in + i), scale), mean), deviation);
  }
};

void float_finish(const float* in, Index n, const Affine& affine, Element element, uint8_t* out,
                  bool streaming) {
  const Finished finished(in, affine);
  if (element == Element::f32) return write_floats<Floats>(finished, n, out, streaming);
  for (Index i = 0; i < n; i += kLanes) {
    if (element == Element::f16) {
      Floats::store_f16(out + 2 * i, finished(i));
    } else {
      Floats::store_bf16(out + 2 * i, finished(i));
    }
  }
}

void finish_square(const float* in, const Affine& affine, const Square& square) {
  stream_square<Floats>(Finished(in, affine), square);
}

struct Evaluated {
  Evaluated(const uint8_t* bytes, const Formula& formula)
      : in(bytes),
        mean(Floats::all(formula.mean)),
        high(Floats::all(formula.high)),
        low(Floats::all(formula.low)) {}
  const uint8_t* in;
  FloatVector mean, high, low;
  FloatVector operator()(Index i) const {
    const FloatVector centred = Floats::sub(Floats::load_bytes(in + i), mean);
    return Floats::fma(centred, high, Floats::mul(centred, low));
  }
};

void evaluate(const uint8_t* in, Index n, const Formula& formula, uint8_t* out, bool streaming) {
  write_floats<Floats>(Evaluated(in, formula), n, out, streaming);
}

// The vectors of the second copy straddle those of the first, so each is worked out only once.
template <class Floats>
FASTPATCH_INLINE void stream_twice(Evaluated make, uint8_t* bytes) {
  constexpr Index n = kShortArea;
  static_assert(n % 16 == 4);
  if constexpr (Floats::kStreams) {
    float* const out = reinterpret_cast<float*>(bytes);
    Index i = (0 - reinterpret_cast<uintptr_t>(out)) / 4 % kLanes + kLanes;
    write_floats<Floats>(make, i, bytes, true);
    write_floats<Floats>(make, i - 4, bytes + 4 * n, true);
    for (FloatVector last = make(i - kLanes); i + kLanes <= n; i += kLanes) {
      const FloatVector next = make(i);
      Floats::stream(out + i, next);
      Floats::stream(out + n + i - 4, Floats::straddle(last, next));
      last = next;
    }
    make.in += i;
    write_floats<Floats>(make, n - i, bytes + 4 * i, true);
    make.in -= 4;
    write_floats<Floats>(make, n - i + 4, bytes + 4 * (n + i - 4), true);
  }
}

void evaluate_twice(const uint8_t* in, const Formula& formula, uint8_t* out) {
  stream_twice<Floats>(Evaluated(in, formula), out);
}

void evaluate_square(const uint8_t* in, const Formula& formula, const Square& square) {
  stream_square<Floats>(Evaluated(in, formula), square);
}

struct Loaded {
  const float* in;
  FloatVector operator()(Index i) const { return Floats::load(in + i); }
};

void stream(uint8_t* out, const uint8_t* in, Index bytes) {
  write_floats<Floats>(Loaded{reinterpret_cast<const float*>(in)}, bytes / 4, out, true);
}

// The generic loops. An instruction set adds its own to these.
Kernels generic_kernels(const char* name) {
  Kernels kernels{};
  kernels.name = name;
  kernels.look_up = look_up_scalar;
  kernels.moves[0] = kMoves<uint8_t>;
  kernels.moves[1] = kMoves<uint16_t>;
  kernels.moves[2] = kMoves<float>;
  kernels.opaque = opaque;
  kernels.pack_pixels = pack_pixels;
  kernels.widen = widen;
  kernels.round_to_levels = round_to_levels;
  kernels.float_lanes = kLanes;
  kernels.float_horizontal = float_horizontal<float>;
  kernels.widening_horizontal = float_horizontal<uint8_t>;
  kernels.float_vertical = float_vertical;
  kernels.float_finish = float_finish;
  kernels.stream = Floats::kStreams ? stream : nullptr;
  kernels.evaluate = kLanes > 1 ? evaluate : nullptr;
  kernels.copy_square = Floats::kStreams ? copy_square : nullptr;
  kernels.evaluate_twice = Floats::kStreams ? evaluate_twice : nullptr;
  kernels.evaluate_square = Floats::kStreams ? evaluate_square : nullptr;
  kernels.finish_square = Floats::kStreams ? finish_square : nullptr;
  return kernels;
}
