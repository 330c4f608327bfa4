// The Python module. Everything is checked here, so that no argument can send a kernel outside a
// buffer.
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <cstring>
#include <deque>
#include <memory>
#include <stdexcept>
#include <string>

#include "driver.h"

namespace fastpatch {
namespace {

constexpr const char* kAxisName = "hf_fastpatch.axis";
// Bounds that keep every product of sizes far inside 64 bits, and a weight inside three digits.
constexpr Index kMaxSide = 1 << 26, kMaxFactor = 1 << 10;
constexpr int32_t kMaxWeight = (1 << 23) - (1 << 16);

struct PythonError {};

void require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

class Buffer {
 public:
  Buffer(PyObject* object, int flags) {
    if (PyObject_GetBuffer(object, &view, flags | PyBUF_FORMAT) != 0) throw PythonError{};
  }
  Buffer(const Buffer&) = delete;
  ~Buffer() { PyBuffer_Release(&view); }

  // `codes` are struct codes; a byte order other than the machine's own does not match.
  bool holds(const char* codes, Index itemsize) const {
    const char* format = view.format + (view.format[0] == '=' || view.format[0] == '@');
    return view.itemsize == itemsize && format[0] && !format[1] && std::strchr(codes, format[0]);
  }

  template <class T>
  std::vector<T> copy() const {
    std::vector<T> items(view.len / sizeof(T));
    if (!items.empty()) std::memcpy(items.data(), view.buf, items.size() * sizeof(T));
    return items;
  }

  Py_buffer view;
};

class WithoutGil {
 public:
  ~WithoutGil() { PyEval_RestoreThread(state_); }

 private:
  PyThreadState* state_ = PyEval_SaveThread();
};

const std::vector<const Kernels*>& all_kernels() {
  static const std::vector<const Kernels*> found = available_kernels();
  return found;
}

const Kernels* kernels_named(const std::string& name) {
  for (const Kernels* kernels : all_kernels()) {
    if (name == kernels->name) return kernels;
  }
  throw std::invalid_argument("this machine lacks the instruction set " + name);
}

Element element_named(const std::string& name) {
  if (name == "uint8") return Element::u8;
  if (name == "float32") return Element::f32;
  if (name == "float16") return Element::f16;
  require(name == "bfloat16", "unknown output type");
  return Element::bf16;
}

std::vector<int32_t> per_output(PyObject* object, Index outputs) {
  const Buffer buffer(object, PyBUF_C_CONTIGUOUS);
  require(buffer.holds("il", 4) && buffer.view.len == 4 * outputs, "expected one int32 per output");
  return buffer.copy<int32_t>();
}

void check_windows(const Taps& taps) {
  Index last_start = 0, last_stop = 0;
  for (Index i = 0; i < taps.outputs; ++i) {
    const Index start = taps.start[i], count = taps.count[i];
    require(count >= 1 && count <= taps.width, "a tap count lies outside the weight table");
    require(start >= last_start && start + count >= last_stop, "tap windows must move forwards");
    require(start + count <= taps.inputs, "a tap lies outside the input");
    require(taps.fused_from.empty() || (taps.fused_from[i] >= 1 && taps.fused_from[i] <= count),
            "fused_from lies outside its taps");
    last_start = start, last_stop = start + count;
  }
}

PyObject* make_axis(PyObject* args) {
  Taps taps;
  const char* isa;
  PyObject *start, *count, *weights, *fused_from;
  if (!PyArg_ParseTuple(args, "nOOOiOz", &taps.inputs, &start, &count, &weights, &taps.precision,
                        &fused_from, &isa)) {
    return nullptr;
  }
  const Buffer table(weights, PyBUF_C_CONTIGUOUS);
  require(table.view.ndim == 2 && table.view.len > 0, "weights must be a non-empty 2-D table");
  taps.outputs = table.view.shape[0], taps.width = table.view.shape[1];
  require(taps.inputs > 0 && taps.inputs <= kMaxSide && taps.outputs <= kMaxSide, "bad axis size");
  taps.start = per_output(start, taps.outputs);
  taps.count = per_output(count, taps.outputs);
  if (table.holds("f", 4)) {
    taps.float_weight = table.copy<float>();
    taps.fused_from = per_output(fused_from, taps.outputs);
  } else {
    require(table.holds("il", 4), "weights must be int32 or float32");
    require(taps.precision >= 1 && taps.precision <= 22, "precision must be 1 to 22");
    taps.weight = table.copy<int32_t>();
    require(weights_within(taps, 1 - kMaxWeight, kMaxWeight - 1), "a weight is too large");
  }
  check_windows(taps);
  auto axis = std::make_unique<Axis>(std::move(taps), isa ? kernels_named(isa) : nullptr);
  PyObject* capsule = PyCapsule_New(axis.get(), kAxisName, [](PyObject* self) {
    delete static_cast<Axis*>(PyCapsule_GetPointer(self, kAxisName));
  });
  if (capsule) axis.release();
  return capsule;
}

const Axis* axis_in(PyObject* object) {
  if (object == Py_None) return nullptr;
  const void* axis = PyCapsule_GetPointer(object, kAxisName);
  if (!axis) throw PythonError{};
  return static_cast<const Axis*>(axis);
}

void add_frame(Job& job, const Buffer& buffer, Index first_row) {
  const Py_buffer& view = buffer.view;
  if (job.frames.empty()) job.float_input = buffer.holds("f", 4);
  require(job.float_input ? buffer.holds("f", 4) : buffer.holds("B", 1),
          "frames must all be uint8 or all be float32");
  require(view.ndim == 3 && view.strides && view.shape[0] == 3, "a frame must be (3, rows, width)");
  require(view.shape[1] > 0 && view.shape[2] > 0 && view.shape[2] <= kMaxSide, "bad frame size");
  job.frames.push_back({static_cast<const uint8_t*>(view.buf), view.strides[0], view.strides[1],
                        view.strides[2], first_row, view.shape[1], view.shape[2]});
}

void check_job(const Job& job, Index value_bytes, Index out_bytes) {
  require(job.patch_height > 0 && job.patch_height <= kMaxFactor && job.patch_width > 0 &&
              job.patch_width <= kMaxSide && job.merge > 0 && job.merge <= kMaxFactor &&
              job.temporal <= kMaxFactor,
          "bad patch layout");
  require(!job.frames.empty() && static_cast<Index>(job.frames.size()) <= job.temporal,
          "there must be 1 to `temporal` frames");
  require(job.first_band >= 0 && job.first_band < job.stop_band && job.stop_band <= kMaxSide,
          "bad range of bands");
  const Index band_height = job.patch_height * job.merge;
  Index top = job.first_band * band_height, bottom = job.stop_band * band_height;
  Index source_width = job.frames[0].width, width = source_width;
  require(!job.horizontal == !job.vertical, "give both axes or neither");
  if (job.horizontal) {
    const Taps &across = job.horizontal->taps, &down = job.vertical->taps;
    require(job.horizontal->arranged_for == job.kernels, "the axis is for another instruction set");
    require(across.weight.empty() == job.float_input && down.weight.empty() == job.float_input,
            "the taps do not match the frames' type");
    require(bottom <= down.outputs, "the bands pass the end of the vertical axis");
    top = down.start[top], bottom = down.start[bottom - 1] + down.count[bottom - 1];
    source_width = across.inputs, width = across.outputs;
  }
  for (const Frame& frame : job.frames) {
    require(frame.width == source_width, "a frame has the wrong width");
    require(
        frame.first_row >= 0 && frame.first_row <= top && bottom - frame.first_row <= frame.rows,
        "a frame lacks rows that the bands need");
  }
  require(width % (job.patch_width * job.merge) == 0, "the width is not a whole number of blocks");
  const Index element_bytes = bytes_of(job.element);
  if (job.float_input) {
    require(job.element != Element::u8 && value_bytes == 3 * sizeof(Affine), "bad affine values");
  } else {
    require(job.element == Element::u8 || value_bytes == 3 * 256 * element_bytes,
            "bad value table");
  }
  const Index band_bytes = 3 * job.temporal * band_height * width * element_bytes;
  require(out_bytes % band_bytes == 0 && out_bytes / band_bytes == job.stop_band - job.first_band,
          "the output has the wrong size");
  require(reinterpret_cast<uintptr_t>(job.out) % element_bytes == 0, "the output is misaligned");
}

PyObject* write_bands(PyObject* args) {
  Job job{};
  const char *isa, *element;
  PyObject *frames, *horizontal, *vertical, *values_object, *out_object;
  Index first_row;
  int streaming;
  if (!PyArg_ParseTuple(args, "sO!nOO(nnnn)(nn)sOOp", &isa, &PyTuple_Type, &frames, &first_row,
                        &horizontal, &vertical, &job.patch_height, &job.patch_width, &job.merge,
                        &job.temporal, &job.first_band, &job.stop_band, &element, &values_object,
                        &out_object, &streaming)) {
    return nullptr;
  }
  std::deque<Buffer> held;
  for (Index f = 0; f < PyTuple_Size(frames); ++f) {
    add_frame(job, held.emplace_back(PyTuple_GetItem(frames, f), PyBUF_STRIDES), first_row);
  }
  const Buffer values(values_object, PyBUF_C_CONTIGUOUS);
  const Buffer out(out_object, PyBUF_C_CONTIGUOUS | PyBUF_WRITABLE);
  job.kernels = kernels_named(isa);
  job.horizontal = axis_in(horizontal), job.vertical = axis_in(vertical);
  job.element = element_named(element);
  job.values = values.view.buf;
  job.out = static_cast<uint8_t*>(out.view.buf);
  job.streaming = streaming != 0;
  check_job(job, values.view.len, out.view.len);
  {
    const WithoutGil released;
    run(job);
  }
  return Py_NewRef(Py_None);
}

PyObject* instruction_sets(PyObject*) {
  const Index count = static_cast<Index>(all_kernels().size());
  PyObject* names = PyTuple_New(count);
  for (Index i = 0; names && i < count; ++i) {
    PyObject* name = PyUnicode_FromString(all_kernels()[i]->name);
    if (!name || PyTuple_SetItem(names, i, name) != 0) Py_CLEAR(names);
  }
  return names;
}

template <PyObject* (*Function)(PyObject*)>
PyObject* translating_errors(PyObject*, PyObject* args) {
  try {
    return Function(args);
  } catch (const PythonError&) {
  } catch (const std::invalid_argument& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  } catch (const std::exception&) {
    PyErr_NoMemory();
  }
  return nullptr;
}

PyMethodDef methods[] = {
    {"instruction_sets", translating_errors<instruction_sets>, METH_NOARGS, nullptr},
    {"make_axis", translating_errors<make_axis>, METH_VARARGS, nullptr},
    {"write_bands", translating_errors<write_bands>, METH_VARARGS, nullptr},
    {nullptr, nullptr, 0, nullptr}};

PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "_core", nullptr, 0, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace fastpatch

PyMODINIT_FUNC PyInit__core() { return PyModule_Create(&fastpatch::definition); }
