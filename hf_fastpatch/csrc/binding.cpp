// The Python module. Everything is checked here, so that no argument can send a kernel outside a
// buffer.
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <cstring>
#include <deque>
#include <memory>
#include <new>
#include <stdexcept>
#include <string>

#include "driver.h"

#if defined(__linux__) && defined(_GLIBCXX_RELEASE) && _GLIBCXX_RELEASE >= 11
// The one function that the core would need of a libstdc++ newer than manylinux_2_28 has.
namespace std {
void __throw_bad_array_new_length() { throw bad_array_new_length(); }
}  // namespace std
#endif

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

PyObject* as_bytearray(const std::vector<int32_t>& items) {
  return PyByteArray_FromStringAndSize(reinterpret_cast<const char*>(items.data()),
                                       static_cast<Index>(4 * items.size()));
}

PyObject* compute_taps(PyObject* args) {
  Sampling how;
  if (!PyArg_ParseTuple(args, "nnddip", &how.inputs, &how.outputs, &how.first, &how.length,
                        &how.radius, &how.in_16_bits)) {
    return nullptr;
  }
  require(how.inputs > 0 && how.inputs <= kMaxSide && how.outputs > 0 && how.outputs <= kMaxSide,
          "bad axis size");
  // An edge that was rounded to single precision may pass the end a little.
  require(how.first >= 0 && how.length > 0 && how.first + how.length <= how.inputs + 0.25,
          "the span must lie inside the axis");
  require(how.radius >= 1 && how.radius <= 3, "the radius must be 1, 2 or 3");
  const Taps taps = integer_taps(how);
  return Py_BuildValue("NNNi", as_bytearray(taps.start), as_bytearray(taps.count),
                       as_bytearray(taps.weight), taps.precision);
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

// Keeps the buffers of one call alive.
using Held = std::deque<Buffer>;

const uint8_t* blend_in(PyObject* object, Held& held) {
  if (object == Py_None) return nullptr;
  const Buffer& table = held.emplace_back(object, PyBUF_C_CONTIGUOUS);
  require(table.holds("B", 1) && table.view.len == 256 * 256, "a blend table is 256 by 256 bytes");
  return static_cast<const uint8_t*>(table.view.buf);
}

Frame frame_in(PyObject* object, Held& held) {
  PyObject *parts, *blend;
  int side_by_side;
  require(PyTuple_Check(object), "a frame must be a tuple");
  if (!PyArg_ParseTuple(object, "O!pO", &PyTuple_Type, &parts, &side_by_side, &blend)) {
    throw PythonError{};
  }
  Frame frame{};
  frame.blend = blend_in(blend, held);
  require(PyTuple_Size(parts) > 0, "a frame needs a part");
  for (Index i = 0; i < PyTuple_Size(parts); ++i) {
    const Buffer& buffer = held.emplace_back(PyTuple_GetItem(parts, i), PyBUF_STRIDES);
    const Py_buffer& view = buffer.view;
    if (i == 0) frame.floats = !frame.blend && buffer.holds("f", 4);
    require(frame.floats ? buffer.holds("f", 4) : buffer.holds("B", 1),
            "a frame must be all uint8 or, without alpha, all float32");
    require(view.ndim == 3 && view.strides && view.shape[0] == (frame.blend ? 4 : 3),
            "a part must be (channels, rows, width)");
    const Index height = view.shape[1], width = view.shape[2];
    require(height > 0 && height <= kMaxSide && width > 0 && width <= kMaxSide, "bad part size");
    require(i == 0 || (side_by_side ? height == frame.height : width == frame.width),
            "the parts do not join");
    const Index top = side_by_side ? 0 : frame.height, left = side_by_side ? frame.width : 0;
    frame.parts.push_back({static_cast<const uint8_t*>(view.buf), view.strides[0], view.strides[1],
                           view.strides[2], top, left, height, width});
    frame.height = top + height, frame.width = left + width;
  }
  require(frame.height <= kMaxSide && frame.width <= kMaxSide, "bad frame size");
  return frame;
}

Resize resize_in(PyObject* object, const Frame& frame) {
  const char* isa;
  PyObject *horizontal, *vertical;
  float divisor, factor;
  if (!PyArg_ParseTuple(object, "sOOff", &isa, &horizontal, &vertical, &divisor, &factor))
    throw PythonError{};
  const Resize resize{kernels_named(isa), axis_in(horizontal), axis_in(vertical), divisor, factor};
  require(!frame.floats || !resize.widens(), "only bytes take a divisor or a factor");
  require(divisor == 0 || factor == 0, "give a divisor or a factor, not both");
  require(!resize.horizontal == !resize.vertical, "give both axes or neither");
  if (resize.horizontal) {
    const Taps &across = resize.horizontal->taps, &down = resize.vertical->taps;
    const bool floats = resize.in_floats(frame);
    require(resize.horizontal->arranged_for == resize.kernels,
            "the axis is for another instruction set");
    require(!resize.vertical->arranged_for, "the vertical axis is a horizontal one");
    require(across.weight.empty() == floats && down.weight.empty() == floats,
            "the taps do not match the frame's type");
    require(across.inputs == frame.width && down.inputs == frame.height,
            "the taps do not match the frame's size");
  }
  return resize;
}

Output output_in(const char* element, const Buffer& values, const Buffer& out, bool streaming,
                 bool floats) {
  const Output output{element_named(element), values.view.buf, static_cast<uint8_t*>(out.view.buf),
                      streaming};
  const Index element_bytes = bytes_of(output.element), value_bytes = values.view.len;
  if (floats) {
    require(output.element != Element::u8 && value_bytes == 3 * sizeof(Affine),
            "bad affine values");
  } else {
    require(output.element == Element::u8 || value_bytes == 3 * 256 * element_bytes,
            "bad value table");
  }
  require(reinterpret_cast<uintptr_t>(output.out) % element_bytes == 0, "the output is misaligned");
  return output;
}

void check_job(const BandJob& job, Index out_bytes) {
  const Frame& first = job.frames[0];
  require(job.patch > 0 && job.patch <= kMaxFactor && job.merge > 0 && job.merge <= kMaxFactor &&
              job.temporal <= (job.channels_last ? 1 : kMaxFactor),
          "bad patch layout");
  require(static_cast<Index>(job.frames.size()) <= job.temporal, "too many frames");
  require(job.first_band >= 0 && job.first_band < job.stop_band && job.stop_band <= kMaxSide,
          "bad range of bands");
  for (const Frame& frame : job.frames) {
    require(
        frame.height == first.height && frame.width == first.width && frame.floats == first.floats,
        "the frames differ in size or type");
  }
  const Index block = job.patch * job.merge, width = job.canvas_width;
  require(width >= job.resize.width(first) && width <= kMaxSide && width % block == 0,
          "the canvas must hold the picture in a whole number of blocks");
  const Index band_bytes = 3 * job.temporal * block * width * bytes_of(job.element);
  require(out_bytes % band_bytes == 0 && out_bytes / band_bytes == job.stop_band - job.first_band,
          "the output has the wrong size");
}

template <class Job>
PyObject* run_without_gil(const Job& job) {
  {
    const WithoutGil released;
    run(job);
  }
  return Py_NewRef(Py_None);
}

PyObject* write_bands(PyObject* args) {
  BandJob job{};
  const char* element;
  PyObject *frames, *resize, *values_object, *out_object;
  int channels_last, streaming;
  if (!PyArg_ParseTuple(args, "O!O!(nnnp)n(nn)sOOp", &PyTuple_Type, &frames, &PyTuple_Type, &resize,
                        &job.patch, &job.merge, &job.temporal, &channels_last, &job.canvas_width,
                        &job.first_band, &job.stop_band, &element, &values_object, &out_object,
                        &streaming)) {
    return nullptr;
  }
  Held held;
  require(PyTuple_Size(frames) > 0, "a job needs a frame");
  for (Index f = 0; f < PyTuple_Size(frames); ++f) {
    job.frames.push_back(frame_in(PyTuple_GetItem(frames, f), held));
  }
  const Buffer values(values_object, PyBUF_C_CONTIGUOUS);
  const Buffer out(out_object, PyBUF_C_CONTIGUOUS | PyBUF_WRITABLE);
  job.resize = resize_in(resize, job.frames[0]);
  job.channels_last = channels_last != 0;
  static_cast<Output&>(job) =
      output_in(element, values, out, streaming != 0, job.resize.in_floats(job.frames[0]));
  check_job(job, out.view.len);
  return run_without_gil(job);
}

PyObject* write_planes(PyObject* args) {
  PlaneJob job{};
  const char* element;
  PyObject *frame, *resize, *values_object, *out_object;
  int streaming;
  if (!PyArg_ParseTuple(args, "OO!(nn)(nn)sOOp", &frame, &PyTuple_Type, &resize, &job.canvas_height,
                        &job.canvas_width, &job.first_row, &job.stop_row, &element, &values_object,
                        &out_object, &streaming)) {
    return nullptr;
  }
  Held held;
  job.frame = frame_in(frame, held);
  job.resize = resize_in(resize, job.frame);
  const Buffer values(values_object, PyBUF_C_CONTIGUOUS);
  const Buffer out(out_object, PyBUF_C_CONTIGUOUS | PyBUF_WRITABLE);
  static_cast<Output&>(job) =
      output_in(element, values, out, streaming != 0, job.resize.in_floats(job.frame));
  const Index height = job.canvas_height, width = job.canvas_width;
  require(height >= job.resize.height(job.frame) && height <= kMaxSide &&
              width >= job.resize.width(job.frame) && width <= kMaxSide,
          "the canvas must hold the picture");
  require(job.first_row >= 0 && job.first_row < job.stop_row && job.stop_row <= height,
          "bad range of rows");
  require(out.view.len == 3 * height * width * bytes_of(job.element),
          "the output has the wrong size");
  return run_without_gil(job);
}

PyObject* write_rows(PyObject* args) {
  RowJob job{};
  PyObject *frame, *resize, *out_object;
  int streaming = 0;
  if (!PyArg_ParseTuple(args, "OO!nO|p", &frame, &PyTuple_Type, &resize, &job.first_row,
                        &out_object, &streaming)) {
    return nullptr;
  }
  job.streaming = streaming;
  Held held;
  job.frame = frame_in(frame, held);
  job.resize = resize_in(resize, job.frame);
  const Buffer out(out_object, PyBUF_STRIDES | PyBUF_WRITABLE);
  const Py_buffer& view = out.view;
  require(view.ndim == 3 && view.strides && view.shape[2] == job.resize.width(job.frame) &&
              (view.shape[2] == 1 || view.strides[2] == 4),
          "the output must be (channels, rows, width), with pixels four bytes apart");
  job.out = static_cast<uint8_t*>(view.buf);
  job.channel_stride = view.strides[0], job.row_stride = view.strides[1];
  if (job.resize.in_floats(job.frame)) {
    require(
        out.holds("f", 4) && view.shape[0] == 3 &&
            (reinterpret_cast<uintptr_t>(job.out) | job.channel_stride | job.row_stride) % 4 == 0,
        "floats go to three aligned planes");
  } else {
    require(out.holds("B", 1) && view.shape[0] == 4 && job.channel_stride == 1,
            "bytes go to pixels of four channels");
  }
  require(job.first_row >= 0 && view.shape[1] <= job.resize.height(job.frame) - job.first_row,
          "the rows pass the end of the picture");
  job.stop_row = job.first_row + view.shape[1];
  return run_without_gil(job);
}

PyObject* write_runs(PyObject* args) {
  RunJob job{};
  const char* isa;
  PyObject *in_object, *values_object, *out_object;
  if (!PyArg_ParseTuple(args, "sOnOO", &isa, &in_object, &job.run, &values_object, &out_object)) {
    return nullptr;
  }
  const Buffer in(in_object, PyBUF_C_CONTIGUOUS), values(values_object, PyBUF_C_CONTIGUOUS);
  const Buffer out(out_object, PyBUF_C_CONTIGUOUS | PyBUF_WRITABLE);
  static_cast<Output&>(job) = output_in("float32", values, out, true, false);
  job.kernels = kernels_named(isa);
  job.in = static_cast<const uint8_t*>(in.view.buf), job.count = in.view.len;
  require(job.run > 0 && job.count % job.run == 0, "the bytes must be whole runs");
  require(out.view.len == 4 * job.count, "the output has the wrong size");
  return run_without_gil(job);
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
    {"compute_taps", translating_errors<compute_taps>, METH_VARARGS, nullptr},
    {"make_axis", translating_errors<make_axis>, METH_VARARGS, nullptr},
    {"write_bands", translating_errors<write_bands>, METH_VARARGS, nullptr},
    {"write_planes", translating_errors<write_planes>, METH_VARARGS, nullptr},
    {"write_rows", translating_errors<write_rows>, METH_VARARGS, nullptr},
    {"write_runs", translating_errors<write_runs>, METH_VARARGS, nullptr},
    {nullptr, nullptr, 0, nullptr}};

PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "_core", nullptr, 0, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace fastpatch

PyMODINIT_FUNC PyInit__core() {
  PyObject* module = PyModule_Create(&fastpatch::definition);
#ifdef Py_GIL_DISABLED
  // The core needs no GIL: it borrows references only from tuples, its statics and axes never
  // change once they are made, and each call has its own working memory.
  if (module) PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED);
#endif
  return module;
}
