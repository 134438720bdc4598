// Runs whole decoder layers in one call. Streaming the weights evicts the Python interpreter from the CPU's caches, so
// every return to Python between kernels is slow.

void layers(const LayersCall& c) {
  static thread_local std::vector<float> scratch;
  const LayerPlan& first = c.plans[0];
  long inner = 0;
  for (int i = 0; i < c.count; ++i) inner = std::max<long>(inner, c.plans[i].down.inputs);
  const long rows = c.rows, hidden = rows * first.qkv.inputs;
  float* qkv = at_least(scratch, rows * (first.qkv.outputs + first.output.inputs + inner) + 2 * hidden);
  float* mixed = qkv + rows * first.qkv.outputs;
  float* gated = mixed + rows * first.output.inputs;
  float *middle = gated + rows * inner, *unwanted = middle + hidden, *level = c.levels;

  const auto apply = [&](LinearCall map, const float* x, const float* residual, float* y) {
    map.x = x, map.residual = residual, map.y = y, map.rows = c.rows, map.threads = c.threads;
    linear(map);
  };
  const float* x = c.x;
  for (int i = 0; i < c.count; ++i) {
    const LayerPlan& plan = c.plans[i];
    AttentionCall mix = plan.attention;
    mix.qkv = qkv, mix.y = mixed, mix.rows = c.rows, mix.threads = c.threads;
    mix.layout = c.layout, mix.tables = c.tables, mix.tails = c.tails;
    float* y = plan.is_output ? std::exchange(level, level + hidden) : unwanted;
    apply(plan.qkv, x, nullptr, qkv);
    attention(mix);
    apply(plan.output, mixed, x, middle);
    apply(plan.gate_up, middle, nullptr, gated);
    apply(plan.down, gated, middle, y);
    x = y;
  }
}

// Only reads memory, as several streams per thread. This measures the bandwidth that the kernels are compared with.
float read_through(const char* memory, long bytes, int streams, int threads) {
  // The offset keeps the streams from mapping to the same CPU cache sets.
  const long length = bytes / threads / streams / 64 * 64 - 64 * 65;
  float result = 0;
#pragma omp parallel for num_threads(threads) reduction(+ : result)
  for (int thread = 0; thread < threads; ++thread) {
    Bits seen = {};
    const char* start = memory + thread * streams * length;
    for (const char* line = start; line < start + length; line += 64)
      for (int s = 0; s < streams; ++s) {
        __builtin_prefetch(line + s * length + kAheadBytes);
        for (int v = 0; v < kVecs; ++v) seen |= (Bits)load(line + s * length + v * sizeof(Vec));
      }
    result += total((Vec)seen);
  }
  return result;
}
