// What a storage holds. A step makes hundreds of these, so it is a bare Python type. See native.pyi.
#pragma once

#include <pybind11/pybind11.h>
#include <structmember.h>

#include "allocator.h"

namespace torch_pjrt {

struct Value {
  PyObject_HEAD
  PyObject *array, *type, *failure;
  int readers;  // the tapes and jobs that have it as an input
  char stored, is_shared;

  static inline PyTypeObject* python_type;

  static Value* make() {
    auto* object = PyType_GenericAlloc(python_type, 0);
    if (!object) throw py::error_already_set();
    return reinterpret_cast<Value*>(object);
  }

  static Value* from(py::handle object) {
    TORCH_CHECK_TYPE(Py_TYPE(object.ptr()) == python_type, "Expected a Value");
    return reinterpret_cast<Value*>(object.ptr());
  }

  PyObject* object() { return reinterpret_cast<PyObject*>(this); }

  static py::handle define_type() {
    static PyMemberDef members[] = {
        {"array", T_OBJECT, offsetof(Value, array)},
        {"type", T_OBJECT, offsetof(Value, type)},
        {"failure", T_OBJECT, offsetof(Value, failure)},
        {"is_shared", T_BOOL, offsetof(Value, is_shared)},
        {},
    };
    const destructor destroy = [](PyObject* object) {
      auto* self = reinterpret_cast<Value*>(object);
      for (auto* member : {self->array, self->type, self->failure}) Py_XDECREF(member);
      python_type->tp_free(object);
      Py_DECREF(python_type);
    };
    PyType_Slot slots[] = {{Py_tp_members, members}, {Py_tp_dealloc, reinterpret_cast<void*>(destroy)}, {}};
    PyType_Spec spec{"torch_pjrt_shim.Value", sizeof(Value), 0, Py_TPFLAGS_DEFAULT, slots};
    python_type = reinterpret_cast<PyTypeObject*>(PyType_FromSpec(&spec));
    return reinterpret_cast<PyObject*>(python_type);
  }
};

// Freeing an array can let other threads run, so references are dropped only when this goes out of scope.
class Discards {
 public:
  // The array goes as soon as nothing can read it, though jobs in flight still refer to the value.
  void unstore(Value* value) {
    if (!value) return;
    value->stored = false;
    drop_array_if_dead(value);
    objects_.push_back(value->object());
  }

  void unread(Value* value) {
    value->readers--;
    drop_array_if_dead(value);
  }

  void unstore_orphans() {
    for (auto* value : Allocator::instance().take_orphans()) unstore(value);
  }

  ~Discards() {
    for (auto* object : objects_) Py_DECREF(object);
  }

 private:
  void drop_array_if_dead(Value* value) {
    if (!value->stored && !value->readers && value->array) objects_.push_back(std::exchange(value->array, nullptr));
  }

  std::vector<PyObject*> objects_;
};

}  // namespace torch_pjrt
