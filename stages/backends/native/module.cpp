// The Python binding. It takes raw addresses and trusts them: backend.py checks shapes and dtypes.
#define Py_LIMITED_API 0x030A0000
#include <Python.h>

#include "interface.h"

namespace {

static_assert(sizeof(void*) == sizeof(Py_ssize_t), "addresses are parsed as Py_ssize_t");

bool has_avx2() {
#if defined(__x86_64__)
  // Every processor with AVX2 and FMA also has F16C.
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#else
  return false;
#endif
}

bool has_avx512() {
#if defined(__x86_64__)
  return __builtin_cpu_supports("avx512f");
#else
  return false;
#endif
}

const Kernels& kernels(int avx2) {
#if defined(__x86_64__)
  if (avx2 && has_avx2()) return kAvx2;
#endif
  return kPortable;
}

// These parse the arguments that are the same for every packet, in the order in which backend.py lists them.
#define LINEAR_FORMAT "(ppnnnfiiiinnnii)"
#define LINEAR_FIELDS(c)                                                                                     \
  &avx2, &c.wide, &c.weight, &c.norm, &c.bias, &c.eps, &c.storage, &c.inputs, &c.outputs, &c.gate, &c.scales, \
      &c.zeros, &c.factors, &c.scale_storage, &c.group
#define ATTENTION_FORMAT "(pnnnnnnnffffiiiiiiii)"
#define ATTENTION_FIELDS(c)                                                                                  \
  &avx2, &c.keys, &c.values, &c.q_norm, &c.k_norm, &c.sinks, &c.frequencies, &c.cache_scales, &c.eps,        \
      &c.rotary_scale, &c.score_scale, &c.growth, &c.storage, &c.heads, &c.kv_heads, &c.head_dim, &c.value_dim, \
      &c.pairs, &c.window, &c.period

template <class Work>
PyObject* without_gil(Work work) {
  Py_BEGIN_ALLOW_THREADS;
  work();
  Py_END_ALLOW_THREADS;
  Py_RETURN_NONE;
}

PyObject* linear(PyObject*, PyObject* args) {
  LinearCall c;
  int avx2;
  if (!PyArg_ParseTuple(args, LINEAR_FORMAT "nnnii", LINEAR_FIELDS(c), &c.x, &c.residual, &c.y, &c.rows, &c.threads))
    return nullptr;
  return without_gil([&] { kernels(avx2).linear(c); });
}

PyObject* attention(PyObject*, PyObject* args) {
  AttentionCall c;
  int avx2;
  if (!PyArg_ParseTuple(args, ATTENTION_FORMAT "nn(nnn)ii", ATTENTION_FIELDS(c), &c.qkv, &c.y, &c.layout,
                        &c.tables, &c.tails, &c.rows, &c.threads))
    return nullptr;
  return without_gil([&] { (c.values ? kernels(avx2).attention : kernels(avx2).latent)(c); });
}

PyObject* recur(PyObject*, PyObject* args) {
  RecurrenceCall c;
  int avx2;
  if (!PyArg_ParseTuple(args, "p(nnnnnnnn)(iiiii)i", &avx2, &c.q, &c.k, &c.v, &c.decay, &c.beta, &c.states, &c.y, &c.kept,
                        &c.chains, &c.steps, &c.key_dim, &c.value_dim, &c.decays, &c.threads))
    return nullptr;
  return without_gil([&] { kernels(avx2).recur(c); });
}

// Returns one LayerPlan as bytes. Python concatenates the plans of a stage's layers and passes them to `layers`.
PyObject* plan_layer(PyObject*, PyObject* args) {
  LayerPlan p = {};
  int avx2;
  if (!PyArg_ParseTuple(args, LINEAR_FORMAT ATTENTION_FORMAT LINEAR_FORMAT LINEAR_FORMAT LINEAR_FORMAT "p",
                        LINEAR_FIELDS(p.qkv), ATTENTION_FIELDS(p.attention), LINEAR_FIELDS(p.output),
                        LINEAR_FIELDS(p.gate_up), LINEAR_FIELDS(p.down), &p.is_output))
    return nullptr;
  return PyBytes_FromStringAndSize((const char*)&p, sizeof p);
}

PyObject* layers(PyObject*, PyObject* args) {
  LayersCall c;
  PyObject* plans;
  int avx2;
  if (!PyArg_ParseTuple(args, "pSnn(nnn)ii", &avx2, &plans, &c.x, &c.levels, &c.layout, &c.tables, &c.tails,
                        &c.rows, &c.threads))
    return nullptr;
  c.plans = (const LayerPlan*)PyBytes_AsString(plans), c.count = PyBytes_Size(plans) / sizeof(LayerPlan);
  return without_gil([&] { kernels(avx2).layers(c); });
}

PyObject* read_through(PyObject*, PyObject* args) {
  const char* memory;
  long bytes;
  int streams, threads;
  if (!PyArg_ParseTuple(args, "nlii", &memory, &bytes, &streams, &threads)) return nullptr;
  return PyFloat_FromDouble(kernels(true).read_through(memory, bytes, streams, threads));
}

#define CHOICE_FORMAT "(nniii)"
#define CHOICE_FIELDS(c) &c.logits, &c.settings, &c.rows, &c.size, &c.count

PyObject* choose(PyObject*, PyObject* args) {
  ChoiceCall c;
  int64_t* chosen;
  if (!PyArg_ParseTuple(args, CHOICE_FORMAT "n", CHOICE_FIELDS(c), &chosen)) return nullptr;
  return without_gil([&] { kernels(true).choose(c, chosen); });
}

PyObject* likeliest(PyObject*, PyObject* args) {
  ChoiceCall c;
  int64_t* best;
  float* totals;
  if (!PyArg_ParseTuple(args, CHOICE_FORMAT "nn", CHOICE_FIELDS(c), &best, &totals)) return nullptr;
  return without_gil([&] { kernels(true).likeliest(c, best, totals); });
}

PyObject* rank(PyObject*, PyObject* args) {
  ChoiceCall c;
  const int64_t* tokens;
  double* results;
  if (!PyArg_ParseTuple(args, CHOICE_FORMAT "nn", CHOICE_FIELDS(c), &tokens, &results)) return nullptr;
  return without_gil([&] { kernels(true).rank(c, tokens, results); });
}

PyMethodDef methods[] = {{"linear", linear, METH_VARARGS, nullptr},
                         {"attention", attention, METH_VARARGS, nullptr},
                         {"recur", recur, METH_VARARGS, nullptr},
                         {"plan_layer", plan_layer, METH_VARARGS, nullptr},
                         {"layers", layers, METH_VARARGS, nullptr},
                         {"read_through", read_through, METH_VARARGS, nullptr},
                         {"choose", choose, METH_VARARGS, nullptr},
                         {"likeliest", likeliest, METH_VARARGS, nullptr},
                         {"rank", rank, METH_VARARGS, nullptr},
                         {nullptr, nullptr, 0, nullptr}};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_kernels", nullptr, -1, methods};

}  // namespace

PyMODINIT_FUNC PyInit__kernels() {
  PyObject* module = PyModule_Create(&definition);
  if (!module) return nullptr;
  PyModule_AddIntConstant(module, "VERSION", kInterfaceVersion);
  PyModule_AddIntConstant(module, "HAS_AVX2", has_avx2());
  PyModule_AddIntConstant(module, "HAS_AVX512", has_avx512());
  return module;
}
