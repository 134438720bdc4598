// y = residual + gate(norm(x) W^T + bias), each part optional.

// The product for a few rows. It is bound by memory bandwidth, and a core reads fastest from several distant addresses
// at once, so P panels that lie far apart are read together.
template <int R, int P, class T>
void stream_panels(const float* x, int inputs, const T* w, int count, float* y, long stride) {
  const long panel = (long)inputs * kPanel;
  const int run = count / P;
  for (int i = 0; i < run; ++i) {
    Tile<R, P, T> tile;
    const T* line = w + i * panel;
    for (int k = 0; k < inputs; ++k, line += kPanel) {
      for (int p = 0; p < P; ++p) __builtin_prefetch((const char*)(line + p * run * panel) + kAheadBytes);
      tile.add(x + k, inputs, line, run * panel);
    }
    tile.finish(y + i * kPanel, stride, run * kPanel);
  }
  if constexpr (P > 1)
    stream_panels<R, 1>(x, inputs, w + P * run * panel, count - P * run, y + P * run * kPanel, stride);
}

// The product for more rows, which is bound by arithmetic. Each tile of rows prefetches its share of the next panel.
template <int R, class T>
void one_panel(const float* x, int inputs, const T* w, float* y, long stride, const char* ahead, int step) {
  Tile<R, 1, T> tile;
  for (int k = 0; k < inputs; ++k, ahead += step) {
    __builtin_prefetch(ahead, 0, 2);
    tile.add(x + k, inputs, w + k * kPanel, 0);
  }
  tile.finish(y, stride, 0);
}

template <class T>
void multiply(const float* x, int rows, int inputs, const T* w, int count, float* y, long stride) {
  if (rows == 1) return stream_panels<1, 4>(x, inputs, w, count, y, stride);
  if (rows == 2) return stream_panels<2, 2>(x, inputs, w, count, y, stride);
  if (rows == 3) return stream_panels<3, 2>(x, inputs, w, count, y, stride);
  const long panel = (long)inputs * kPanel;
  const int block = std::max(4, kBlockFloats / inputs / kMostRows) * kMostRows;
  const int blocks = (rows + block - 1) / block;
  for (int b = 0; b < blocks; ++b) {
    const int first = (long)rows * b / blocks, size = (long)rows * (b + 1) / blocks - first;
    const int tiles = (size + kMostRows - 1) / kMostRows;
    const int step = (kPanel * sizeof(T) + tiles - 1) / tiles;
    for (int i = 0; i < count; ++i)
      for (int t = 0; t < tiles; ++t) {
        const long from = first + size * t / tiles, to = first + size * (t + 1) / tiles;
        const char* ahead = (const char*)(w + (i + 1) * panel) + (long)t * step * inputs;
        FOR_ROWS(to - from, one_panel, x + from * inputs, inputs, w + i * panel,
                 y + from * stride + i * kPanel, stride, ahead, step);
      }
  }
}

// Every gate is gate x sigmoid(something) x up, since 1 + tanh(u) = 2 sigmoid(2u).
inline Vec gated(Vec gate, Vec up, int kind) {
  Vec argument = gate;
  if (kind == kGelu) argument = gate * (1.5957691216f + 0.0713548163f * gate * gate);
  if (kind == kClamped) {
    gate = gate > 7.0f ? splat(7) : gate;
    up = (up > 7.0f ? splat(7) : up < -7.0f ? splat(-7) : up) + 1.0f;
    argument = 1.702f * gate;
  }
  if (kind == kLimited) {
    argument = gate = gate > 10.0f ? splat(10) : gate;
    up = up > 10.0f ? splat(10) : up < -10.0f ? splat(-10) : up;
  }
  return gate / (1.0f + exponential(-argument)) * up;
}

inline void finish_row(const LinearCall& c, float* sums, long row) {
  const int width = c.gate ? c.outputs / 2 : c.outputs;
  if (c.factors)
    for (int i = 0; i < c.outputs; ++i) sums[i] *= c.factors[i];
  if (c.bias)
    for (int i = 0; i < c.outputs; ++i) sums[i] += c.bias[i];
  float* y = c.y + row * width;
  if (c.gate) {
    for (int i = 0; i < width; i += kLanes) {
      const Vec result = gated(load(sums + i), load(sums + width + i), c.gate);
      if (i + kLanes <= width) store(result, y + i);
      else std::memcpy(y + i, &result, (width - i) * sizeof(float));
    }
  } else if (y != sums) {
    std::memcpy(y, sums, width * sizeof(float));
  }
  if (c.residual)
    for (int i = 0; i < width; ++i) y[i] += c.residual[row * width + i];
}

// Computes `count` panels from `first` on.
inline void multiply_part(const LinearCall& c, const float* x, long first, long count, float* y, long stride) {
  const bool is_packed = c.storage >= kInt8;
  const char* w = (const char*)c.weight + (is_packed ? 0 : first * c.inputs * kPanel * (c.storage == kFloat32 ? 4 : 2));
#if defined(WIDE_PRODUCTS)
  if (c.wide && is_packed) return multiply_wide(PackedProduct{c, x, first, count, y, stride});
  if (c.wide && c.rows > 1) return multiply_wide({x, c.rows, c.inputs, w, count, y, stride}, c.storage);
#endif
  if (is_packed) multiply_packed({c, x, first, count, y, stride});
  else if (c.storage == kBFloat16) multiply(x, c.rows, c.inputs, (const BFloat16*)w, count, y, stride);
  else if (c.storage == kFloat16) multiply(x, c.rows, c.inputs, (const Half*)w, count, y, stride);
  else multiply(x, c.rows, c.inputs, (const float*)w, count, y, stride);
}

void linear(const LinearCall& c) {
  static thread_local std::vector<float> normed_scratch, sums_scratch;
  const long stride = round_up(c.outputs, kPanel), panels = stride / kPanel;
  float* normed = c.norm ? at_least(normed_scratch, (long)c.rows * c.inputs) : nullptr;
  const bool in_place = !c.gate && stride == c.outputs;
  float* sums = in_place ? c.y : at_least(sums_scratch, c.rows * stride + kLanes);
  if (normed)
    for (long r = 0; r < c.rows; ++r)
      normalise(c.x + r * c.inputs, c.norm, c.eps, c.inputs, normed + r * c.inputs);
  const int parts = panels * c.inputs * c.rows < 2048 ? 1 : c.threads;
#pragma omp parallel for num_threads(c.threads) if (parts > 1)
  for (int part = 0; part < parts; ++part) {
    const long first = panels * part / parts, count = panels * (part + 1) / parts - first;
    multiply_part(c, normed ? normed : c.x, first, count, sums + first * kPanel, stride);
  }
#pragma omp parallel for num_threads(c.threads) if (parts > 1 && c.rows >= 8)
  for (long r = 0; r < c.rows; ++r) finish_row(c, sums + r * stride, r);
}
