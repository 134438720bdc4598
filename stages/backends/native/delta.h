// The gated delta net's recurrence, one step after another. So a position's sums do not depend on where its chain began.

void recur(const RecurrenceCall& c) {
  const long size = (long)c.key_dim * c.value_dim;
#pragma omp parallel for num_threads(c.threads) if (c.threads > 1)
  for (long chain = 0; chain < c.chains; ++chain) {
    static thread_local std::vector<float> scratch;
    float* __restrict state = at_least(scratch, size + c.value_dim);
    float* __restrict update = state + size;
    std::copy_n(c.states + chain * size, size, state);
    for (long step = 0, at = chain * c.steps; step < c.steps; ++step, ++at) {
      const float *q = c.q + at * c.key_dim, *k = c.k + at * c.key_dim, *v = c.v + at * c.value_dim;
      float* __restrict y = c.y + at * c.value_dim;
      std::fill_n(update, c.value_dim, 0.0f);
      for (int i = 0; i < c.key_dim; ++i) {
        const float decay = c.decay[at * c.decays + i % c.decays];
        float* __restrict line = state + i * c.value_dim;
        for (int j = 0; j < c.value_dim; ++j) update[j] += k[i] * (line[j] *= decay);
      }
      for (int j = 0; j < c.value_dim; ++j) update[j] = c.beta[at] * (v[j] - update[j]), y[j] = 0;
      for (int i = 0; i < c.key_dim; ++i) {
        float* __restrict line = state + i * c.value_dim;
        for (int j = 0; j < c.value_dim; ++j) y[j] += q[i] * (line[j] += k[i] * update[j]);
      }
      if (c.kept && step + 1 == c.kept[chain]) std::copy_n(state, size, c.states + chain * size);
    }
  }
}
