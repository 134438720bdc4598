// The arguments that Python passes to the kernels. Activations are float32; weights and KV caches are in `Storage`.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <type_traits>
#include <utility>
#include <vector>

// Raise this whenever an argument list or a layout changes, here and in __init__.py.
constexpr int kInterfaceVersion = 7;

// A matrix is stored in panels of 16 outputs: [outputs / 16][inputs][16]. In a KV cache block, each head's keys form
// one panel, with the 16 slots as its outputs.
constexpr int kPanel = 16;

// The last four are the packed forms of stages/weights/packed.py. A KV cache may be in kFp8 too.
enum Storage { kFloat32, kBFloat16, kFloat16, kInt8, kInt4, kFp8, kFp4 };
enum Gate { kNoGate, kSilu, kGelu, kClamped, kLimited };  // see stages/spec.py

// x is processed in blocks of about this many floats, which fit the L2 cache.
constexpr int kBlockFloats = 64 * 1024;
constexpr int kAheadBytes = 1024;  // how far ahead weights are prefetched

struct LinearCall {
  const void* weight;
  const float* norm;  // [inputs] or null: RMS-normalise x first
  const float* bias;  // [outputs] or null
  float eps;
  int storage, inputs, outputs;
  int gate;  // If there is one, the outputs are [gate; up], and y is half as wide.
  // A packed matrix has 32-bit words of consecutive codes, [panels][words][16], and these for each group of inputs:
  const void* scales;    // [panels][groups][16], in `scale_storage`
  const uint8_t* zeros;  // the same shape, or null
  const float* factors;  // [outputs], or null
  int scale_storage, group;
  int wide;               // whether to use AVX-512, which the processor must then have
  const float* x;         // [rows][inputs]
  const float* residual;  // y's shape, or null
  float* y;
  int rows, threads;
};

// One row of Packet.rows in stages/packet.py. The fields must be in the order of its columns.
struct Row {
  int32_t token, position, slot, table_start, tail_start, tail_length, horizon;
};

struct AttentionCall {
  void* keys;    // [blocks][kv_heads][head_dim][16], or [slots][head_dim] if there are no values
  void* values;  // [blocks][kv_heads][16][head_dim rounded up to 16], or null: see latent.h
  const float* q_norm;  // [head_dim] or null
  const float* k_norm;
  const float* sinks;        // [heads] or null
  const float* frequencies;  // [pairs]
  const float* cache_scales;  // [2] or null: the keys and the values are stored divided by these
  float eps, rotary_scale, score_scale, growth;
  int storage, heads, kv_heads, head_dim, value_dim, pairs, window, period;
  float* qkv;  // [rows][queries, keys and any values]; q and k are rotated in place
  float* y;    // [rows][heads value_dim]
  const Row* layout;
  const int32_t* tables;
  const int32_t* tails;
  int rows, threads;
};

// A chain is one head of one segment. The inputs and y are [chains][steps][their size].
struct RecurrenceCall {
  const float *q, *k, *v, *decay, *beta;
  float* states;  // [chains][key_dim][value_dim]. Each becomes the state after its chain's `kept` steps.
  float* y;
  const int32_t* kept;  // [chains] or null
  int chains, steps, key_dim, value_dim, decays, threads;
};

// The arguments of a decoder layer's five kernel calls that are the same for every packet.
struct LayerPlan {
  LinearCall qkv, output, gate_up, down;
  AttentionCall attention;
  int is_output;
};

struct LayersCall {
  const LayerPlan* plans;
  int count;
  const float* x;  // [rows][hidden]
  float* levels;   // [output layers][rows][hidden]
  const Row* layout;
  const int32_t* tables;
  const int32_t* tails;
  int rows, threads;
};

// It has the fields of SamplingRow in ../sampler.py.
struct SamplingRow {
  double temperature;
  int64_t top_k;
  double top_p, min_p;
  int64_t key, hidden_row, probe;
};

struct ChoiceCall {
  const float* logits;          // [rows][size]
  const SamplingRow* settings;  // [rows], or null if all are greedy
  int rows, size;
  int count;  // the tokens to list for each row, at most `size`
};

// y = x W^T, for some consecutive panels of W.
struct Product {
  const float* x;
  long rows, inputs;
  const char* weight;
  long panels;
  float* y;
  long stride;  // of y's rows
};

// The same for a packed W, from its panel `first` on. y starts at that panel's outputs.
struct PackedProduct {
  const LinearCall& map;
  const float* x;
  long first, panels;
  float* y;
  long stride;
};

struct Kernels {
  void (*linear)(const LinearCall&);
  void (*attention)(const AttentionCall&);
  void (*latent)(const AttentionCall&);
  void (*recur)(const RecurrenceCall&);
  void (*layers)(const LayersCall&);
  float (*read_through)(const char* memory, long bytes, int streams, int threads);
  void (*choose)(const ChoiceCall&, int64_t* chosen);
  void (*likeliest)(const ChoiceCall&, int64_t* best, float* totals);
  void (*rank)(const ChoiceCall&, const int64_t* tokens, double* results);
};

extern const Kernels kPortable;
#if defined(__x86_64__)
extern const Kernels kAvx2;
// These need AVX-512.
void multiply_wide(const Product&, int storage);
void multiply_wide(const PackedProduct&);
#endif
