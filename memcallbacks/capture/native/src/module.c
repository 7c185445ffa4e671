// The recorder's face to Python. `_recorder.pyi` says what each function does.
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <pthread.h>

#include "recorder.h"

typedef struct {
  PyObject ob_base;
  Reader reader;
  bool is_open;
  Py_buffer page;
  size_t slack_count;  // as the last step ended
} ReaderObject;

static PyObject *missing(const char *symbol) {
  return PyErr_Format(PyExc_LookupError, "this torch has no %s where it is expected", symbol);
}

// ---- readers, whose list changes only under both the GIL and the lock

static PyObject *close_reader(ReaderObject *self, PyObject *unused) {
  if (!self->is_open) Py_RETURN_NONE;
  self->is_open = false;
  lock();
  remove_reader(&self->reader);
  unlock();
  if (!recorder.readers) unhook_torch();
  PyBuffer_Release(&self->page);
  Py_RETURN_NONE;
}

static void free_reader(ReaderObject *self) {
  Py_DECREF(close_reader(self, NULL));
  Py_TYPE(self)->tp_free(self);
}

static PyObject *new_reader(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
  Py_ssize_t bytes;
  int wants_ops;
  if (!PyArg_ParseTuple(arguments, "np", &bytes, &wants_ops)) return NULL;
  ReaderObject *self = (ReaderObject *)type->tp_alloc(type, 0);
  if (!self) return NULL;
  self->reader.wants_ops = wants_ops;
  lock();
  bool is_open = self->is_open = add_reader(&self->reader, bytes);
  unlock();
  const char *symbol = is_open && !self->reader.next ? hook_torch() : NULL;
  if (is_open && !symbol) return (PyObject *)self;
  Py_DECREF(self);
  return symbol ? missing(symbol) : PyErr_NoMemory();
}

static bool check_open(const ReaderObject *self) {
  if (!self->is_open) PyErr_SetString(PyExc_ValueError, "the reader is closed");
  return self->is_open;
}

// Those of the first devices. It is called under the lock, which it gives up.
static PyObject *take_gauges(Reader *reader, int count) {
  Gauge gauges[DEVICE_COUNT];
  for (int device = 0; device < count; device++) {
    gauges[device] = reader->gauges[device];
    reset_gauge(&reader->gauges[device], device);
  }
  long long level = recorder.level;
  unsigned long long position = recorder.head, time = now(), signature = reader->signature;
  PyObject *missed_block = reader->missed_block ? Py_True : Py_False;
  reader->missed_block = false;
  unlock();

  PyObject *peaks = PyList_New(count);
  for (int device = 0; peaks && device < count; device++) {
    const Gauge *gauge = &gauges[device];
    PyObject *peak = Py_BuildValue("LL(IIi)K", gauge->peak, gauge->peak_reserved, gauge->place.op,
                                   gauge->place.stack, gauge->place.in_forward, gauge->signature);
    if (!peak || PyList_SetItem(peaks, device, peak)) Py_CLEAR(peaks);
  }
  return Py_BuildValue("KKIKLON", position, time, reader->thread, signature, level, missed_block, peaks);
}

static PyObject *read_gauges(ReaderObject *self, PyObject *unused) {
  if (!check_open(self)) return NULL;
  lock();
  return take_gauges(&self->reader, recorder.device_count);
}

static PyObject *begin(ReaderObject *self, PyObject *arguments) {
  unsigned long long seed;
  int may_follow;
  if (!check_open(self) || !PyArg_ParseTuple(arguments, "Kp", &seed, &may_follow)) return NULL;
  self->reader.thread = enter()->id;
  end_cues(false);
  begin_step(&self->reader, seed, may_follow);
  return take_gauges(&self->reader, 1);  // an accelerator's step began when its counters were read
}

static PyObject *end(ReaderObject *self, PyObject *unused) {
  if (!check_open(self)) return NULL;
  lock();
  end_cues(true);
  self->slack_count = self->reader.slack_count;
  return take_gauges(&self->reader, recorder.device_count);
}

// Other threads only add to it, so it is read without the lock.
static PyObject *copy_slack(ReaderObject *self, PyObject *unused) {
  if (!check_open(self)) return NULL;
  return PyBytes_FromStringAndSize((const char *)self->reader.slack, self->slack_count * sizeof(Slack));
}

static PyObject *copy_records(ReaderObject *self, PyObject *arguments) {
  unsigned long long first, end;
  if (!check_open(self) || !PyArg_ParseTuple(arguments, "KK", &first, &end)) return NULL;
  if (end - first > recorder.capacity) Py_RETURN_NONE;
  PyObject *copy = PyBytes_FromStringAndSize(NULL, (end - first) * sizeof(Record));
  if (!copy) return NULL;
  Record *records = (Record *)PyBytes_AS_STRING(copy);
  lock();
  if (end > first) catch_up();
  bool is_whole = recorder.head - first <= recorder.capacity;
  for (uint64_t at = first; is_whole && at < end; at++) {
    records[at - first] = recorder.ring[at & (recorder.capacity - 1)];
  }
  unlock();
  if (is_whole) return copy;
  Py_DECREF(copy);
  Py_RETURN_NONE;
}

static PyObject *set_page(ReaderObject *self, PyObject *arguments) {
  Py_buffer page;
  if (!check_open(self) || !PyArg_ParseTuple(arguments, "w*", &page)) return NULL;
  if (page.len < PAGE_BYTES || self->page.obj) {
    PyBuffer_Release(&page);
    return PyErr_Format(PyExc_ValueError, "a reader takes one page, of %d bytes", PAGE_BYTES);
  }
  self->page = page;
  lock();
  self->reader.page = page.buf;
  unlock();
  Py_RETURN_NONE;
}

static PyObject *set_wants(ReaderObject *self, PyObject *arguments) {
  int wants_cpu, is_discovering;
  if (!check_open(self) || !PyArg_ParseTuple(arguments, "pp", &wants_cpu, &is_discovering)) return NULL;
  lock();
  self->reader.wants_cpu = wants_cpu;
  self->reader.is_discovering = is_discovering;
  serve_readers();
  unlock();
  Py_RETURN_NONE;
}

static PyTypeObject ReaderType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "_recorder.Reader",
    .tp_basicsize = sizeof(ReaderObject),
    .tp_new = new_reader,
    .tp_dealloc = (destructor)free_reader,
    .tp_methods = (PyMethodDef[]){{"close", (PyCFunction)close_reader, METH_NOARGS},
                                  {"read", (PyCFunction)read_gauges, METH_NOARGS},
                                  {"begin_step", (PyCFunction)begin, METH_VARARGS},
                                  {"end_step", (PyCFunction)end, METH_NOARGS},
                                  {"records", (PyCFunction)copy_records, METH_VARARGS},
                                  {"slack", (PyCFunction)copy_slack, METH_NOARGS},
                                  {"set_page", (PyCFunction)set_page, METH_VARARGS},
                                  {"set_wants", (PyCFunction)set_wants, METH_VARARGS},
                                  {0}},
};

// ---- what Python tells

static PyObject *set_program(PyObject *module, PyObject *arguments) {
  PyObject *module_call, *optimizer_step;
  int optimizer_local;
  const char *libraries;
  Py_ssize_t size;
  if (!PyArg_ParseTuple(arguments, "OOiy#", &module_call, &optimizer_step, &optimizer_local, &libraries,
                        &size))
    return NULL;
  size = Py_MIN(size, (Py_ssize_t)sizeof program.libraries - 2);
  lock();
  program.module_call = module_call;
  program.optimizer_step = optimizer_step;
  program.optimizer_local = optimizer_local;
  memset(program.libraries, 0, sizeof program.libraries);
  memcpy(program.libraries, libraries, size);
  unlock();
  Py_RETURN_NONE;
}

static PyObject *set_layout(PyObject *module, PyObject *arguments) {
  if (!PyArg_ParseTuple(arguments, "lll", &layout.storage, &layout.sizes, &layout.data)) return NULL;
  const char *symbol = find_torch();
  if (symbol) return missing(symbol);
  Py_RETURN_NONE;
}

static PyObject *measure_calls(PyObject *module, PyObject *arguments) {
  long long sequence;
  PyObject *work;
  if (!PyArg_ParseTuple(arguments, "LO", &sequence, &work)) return NULL;
  begin_measuring(sequence);
  PyObject *result = PyObject_CallNoArgs(work);
  end_measuring();
  if (!result) return NULL;
  Py_DECREF(result);
  return PyBool_FromLong(layout.sequence && layout.list_tag);
}

static PyObject *name_module(PyObject *module, PyObject *arguments) {
  unsigned long long address, named;
  if (!PyArg_ParseTuple(arguments, "KK", &address, &named)) return NULL;
  lock();
  if (named && recorder.readers) {
    table_set(&program.modules, address, named);
  } else {
    table_take(&program.modules, address);
  }
  unlock();
  Py_RETURN_NONE;
}

static PyObject *is_counted(PyObject *module, PyObject *argument) {
  unsigned long long address = PyLong_AsUnsignedLongLongMask(argument);
  lock();
  bool is_there = table_get(&recorder.blocks, address);
  unlock();
  return PyErr_Occurred() ? NULL : PyBool_FromLong(is_there);
}

static PyObject *are_inside(PyObject *module, PyObject *arguments) {
  Py_buffer addresses;
  int is_thorough;
  if (!PyArg_ParseTuple(arguments, "y*p", &addresses, &is_thorough)) return NULL;
  size_t count = addresses.len / sizeof(uint64_t);
  PyObject *found = PyBytes_FromStringAndSize(NULL, count);
  lock();
  if (found) find_inside(addresses.buf, count, is_thorough, PyBytes_AS_STRING(found));
  unlock();
  PyBuffer_Release(&addresses);
  return found;
}

static PyObject *count_blocks(PyObject *module, PyObject *arguments) {
  Py_buffer addresses, sizes;
  if (!PyArg_ParseTuple(arguments, "y*y*", &addresses, &sizes)) return NULL;
  count_older(addresses.buf, sizes.buf, Py_MIN(addresses.len, sizes.len) / sizeof(uint64_t));
  PyBuffer_Release(&addresses);
  PyBuffer_Release(&sizes);
  Py_RETURN_NONE;
}

static PyObject *change_level(PyObject *module, PyObject *arguments) {
  unsigned long long address;
  long long size;
  if (!PyArg_ParseTuple(arguments, "KL", &address, &size)) return NULL;
  outsider_changed(address, size);
  Py_RETURN_NONE;
}

static PyObject *pause_thread(PyObject *module, PyObject *paused) {
  Thread *thread = enter();
  if (!thread) Py_RETURN_FALSE;
  bool was_paused = thread->is_paused;
  thread->is_paused = paused == Py_True;
  unlock();
  return PyBool_FromLong(was_paused);
}

// ---- what Python asks. What the arena holds never changes, so it is read without the lock.

static const void *look_up(PyObject *argument) {
  Id id = PyLong_AsUnsignedLongMask(argument);
  lock();
  const void *data = arena_has(id) ? interned(id) : NULL;
  unlock();
  if (!data) PyErr_SetObject(PyExc_KeyError, argument);
  return data;
}

static PyObject *get_text(PyObject *module, PyObject *id) {
  const char *text = look_up(id);
  return text ? PyUnicode_DecodeUTF8(text, strlen(text), "backslashreplace") : NULL;
}

static PyObject *get_frame(PyObject *module, PyObject *id) {
  const Frame *frame = look_up(id);
  if (!frame) return NULL;
  return Py_BuildValue("IIIiKi", frame->caller, frame->file, frame->function, frame->line, frame->owner,
                       frame->is_distinct);
}

static PyObject *is_full(PyObject *module, PyObject *unused) {
  lock();
  bool answer = arena_is_full();
  unlock();
  return PyBool_FromLong(answer);
}

static PyObject *skip_stacks(PyObject *module, PyObject *skips) {
  lock();
  bool before = program.skips_stacks;
  program.skips_stacks = skips == Py_True;
  unlock();
  return PyBool_FromLong(before);
}

// A child must not inherit the lock from another thread, nor write to its parent's page.
static void after_fork_in_child(void) {
  for (Reader *reader = recorder.readers; reader; reader = reader->next) reader->page = NULL;
  unlock();
}

PyMODINIT_FUNC PyInit__recorder(void) {
  static PyMethodDef functions[] = {
      {"set_program", set_program, METH_VARARGS},
      {"set_layout", set_layout, METH_VARARGS},
      {"measure_calls", measure_calls, METH_VARARGS},
      {"name_module", name_module, METH_VARARGS},
      {"is_counted", is_counted, METH_O},
      {"find_inside", are_inside, METH_VARARGS},
      {"count_blocks", count_blocks, METH_VARARGS},
      {"change_level", change_level, METH_VARARGS},
      {"pause", pause_thread, METH_O},
      {"text", get_text, METH_O},
      {"frame", get_frame, METH_O},
      {"is_full", is_full, METH_NOARGS},
      {"skip_stacks", skip_stacks, METH_O},
      {0},
  };
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_recorder", .m_size = -1, .m_methods = functions};
  static bool has_fork_handlers;
  if (!has_fork_handlers && pthread_atfork(lock, unlock, after_fork_in_child)) return PyErr_NoMemory();
  has_fork_handlers = true;
  PyObject *module = PyModule_Create(&definition);
  if (module && PyModule_AddType(module, &ReaderType)) Py_CLEAR(module);
  return module;
}
