// The arguments that Python passes to the kernels. Activations are float32; weights and KV caches are in `Storage`.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <utility>
#include <vector>

// Raise this whenever an argument list or a layout changes, here and in __init__.py.
constexpr int kInterfaceVersion = 2;

// A matrix is stored in panels of 16 outputs: [outputs / 16][inputs][16]. In a KV cache block, each head's keys form
// one panel, with the 16 slots as its outputs.
constexpr int kPanel = 16;

enum Storage { kFloat32, kBFloat16, kFloat16 };

struct LinearCall {
  const void* weight;
  const float* norm;  // [inputs] or null: RMS-normalise x first
  const float* bias;  // [outputs] or null
  float eps;
  int storage, inputs, outputs;
  int gated;              // the outputs are [gate; up], and y = silu(gate) * up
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
  void* keys;    // [blocks][kv_heads][head_dim][16]
  void* values;  // [blocks][kv_heads][16][head_dim rounded up to 16]
  const float* q_norm;  // [head_dim] or null
  const float* k_norm;
  const float* frequencies;  // [pairs]
  float eps, rotary_scale;
  int storage, heads, kv_heads, head_dim, pairs, window;
  float* qkv;  // [rows][(heads + 2 kv_heads) head_dim]; q and k are rotated in place
  float* y;    // [rows][heads head_dim]
  const Row* layout;
  const int32_t* tables;
  const int32_t* tails;
  int rows, threads;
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

struct ChoiceCall {
  const float* logits;
  int size;
  double temperature;
  int top_k;  // A value of `size` turns top-k off.
  double top_p, min_p;
  long long key;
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

struct Kernels {
  void (*linear)(const LinearCall&);
  void (*attention)(const AttentionCall&);
  void (*layers)(const LayersCall&);
  float (*read_through)(const char* memory, long bytes, int streams, int threads);
  int (*choose)(const ChoiceCall&);
  double (*likeliest)(const float* logits, int size, int count, int* best);
};

extern const Kernels kPortable;
#if defined(__x86_64__)
extern const Kernels kAvx2;
// Computes the product with AVX-512. It returns false, and does nothing, if the processor lacks that.
bool multiply_wide(const Product&, int storage);
#endif
