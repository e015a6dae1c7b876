// Python objects, through Python's stable ABI. Everything here needs the interpreter's lock.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>

// Declared here, so that a build needs no Python headers.
#pragma GCC visibility push(default)
extern "C" {
struct PyObject;
extern PyObject _Py_NoneStruct, _Py_TrueStruct, _Py_FalseStruct;
extern PyObject PyFloat_Type, PyUnicode_Type, PyDict_Type;
extern PyObject *PyExc_RuntimeError, *PyExc_TypeError, *PyExc_ValueError;
void Py_IncRef(PyObject*);
void Py_DecRef(PyObject*);
PyObject* Py_BuildValue(const char*, ...);
char* PyBytes_AsString(PyObject*);
PyObject* PyDict_GetItemWithError(PyObject*, PyObject*);
int PyDict_Next(PyObject*, ptrdiff_t*, PyObject**, PyObject**);
void PyErr_Clear();
int PyErr_ExceptionMatches(PyObject*);
PyObject* PyErr_NoMemory();
PyObject* PyErr_Occurred();
void PyErr_SetString(PyObject*, const char*);
void PyEval_RestoreThread(void*);
void* PyEval_SaveThread();
double PyFloat_AsDouble(PyObject*);
PyObject* PyIter_Next(PyObject*);
unsigned long long PyLong_AsUnsignedLongLongMask(PyObject*);
PyObject* PyObject_CallFunction(PyObject*, const char*, ...);
PyObject* PyObject_CallMethodObjArgs(PyObject*, PyObject*, ...);
PyObject* PyObject_GetAttr(PyObject*, PyObject*);
int PyObject_IsTrue(PyObject*);
PyObject* PyObject_Repr(PyObject*);
PyObject* PyObject_Str(PyObject*);
PyObject* PySequence_GetItem(PyObject*, ptrdiff_t);
ptrdiff_t PySequence_Size(PyObject*);
PyObject* PyTuple_New(ptrdiff_t);
int PyTuple_SetItem(PyObject*, ptrdiff_t, PyObject*);
int PyType_IsSubtype(PyObject*, PyObject*);
PyObject* PyUnicode_AsUTF8String(PyObject*);
PyObject* PyUnicode_InternFromString(const char*);
}
#pragma GCC visibility pop

namespace fused_optim::host {

// Python's error indicator is set. The entry point passes the error on.
struct PythonError {};

// A key or an attribute's name. It lives as long as the process.
struct Name {
  explicit Name(std::string name)
      : text(std::move(name)), object(PyUnicode_InternFromString(text.c_str())) {}
  std::string text;
  PyObject* object;
};

// A reference that keeps its object alive. It is false if there is no object, or if that is None.
class Object {
 public:
  // `object.__basicsize__`, which Python gives at the start.
  static inline size_t header_bytes = 0;

  Object() = default;
  Object(const Object& other) : Object(borrowed(other.raw_)) {}
  Object(Object&& other) noexcept : raw_(other.release()) {}
  Object& operator=(Object other) noexcept { return std::swap(raw_, other.raw_), *this; }
  ~Object() {
    if (raw_) Py_DecRef(raw_);
  }

  // Takes the result of a call, which is null if the call failed.
  static Object owned(PyObject* raw) {
    if (!raw) throw PythonError();
    return Object(raw);
  }
  static Object borrowed(PyObject* raw) {
    if (raw) Py_IncRef(raw);
    return Object(raw);
  }
  // As Py_BuildValue. Several values make a tuple.
  template <class... Values>
  static Object of(const char* format, Values... values) {
    return owned(Py_BuildValue(format, values...));
  }
  // Of what `convert` makes of each item.
  template <class Items, class Convert>
  static Object tuple(const Items& items, Convert convert) {
    Object made = owned(PyTuple_New(items.size()));
    ptrdiff_t size = 0;
    for (const auto& item : items) PyTuple_SetItem(made.raw(), size++, convert(item).release());
    return made;
  }
  static Object none() { return borrowed(&_Py_NoneStruct); }

  explicit operator bool() const { return raw_ && raw_ != &_Py_NoneStruct; }
  PyObject* raw() const { return raw_ ? raw_ : &_Py_NoneStruct; }
  PyObject* release() { return std::exchange(raw_, nullptr); }

  // It ends the object's header. PyObject_Type would take a tenth of a small step.
  PyObject* type() const { return *(reinterpret_cast<PyObject**>(after_header()) - 1); }
  char* after_header() const { return reinterpret_cast<char*>(raw()) + header_bytes; }
  bool is_a(PyObject* wanted) const { return type() == wanted || PyType_IsSubtype(type(), wanted); }

  Object attribute(const Name& name) const { return owned(PyObject_GetAttr(raw(), name.object)); }

  template <class... Objects>
  Object call(const Name& method, const Objects&... arguments) const {
    return owned(PyObject_CallMethodObjArgs(raw(), method.object, arguments.raw()..., nullptr));
  }

  // A dict's value, or no object.
  Object find(PyObject* key) const {
    PyObject* value = PyDict_GetItemWithError(raw(), key);
    if (!value && PyErr_Occurred()) throw PythonError();
    return borrowed(value);
  }
  Object find(const Name& key) const { return find(key.object); }

  int64_t size() const { return checked(PySequence_Size(raw())); }
  Object operator[](int64_t index) const { return owned(PySequence_GetItem(raw(), index)); }

  // An iterator's next item, or no object at its end.
  Object next() const {
    PyObject* item = PyIter_Next(raw());
    if (!item && PyErr_Occurred()) throw PythonError();
    return Object(item);
  }

  double real() const { return checked(PyFloat_AsDouble(raw())); }
  bool is_true() const { return *this && checked(PyObject_IsTrue(raw())); }
  // Modulo 2^64.
  uint64_t integer() const { return checked(PyLong_AsUnsignedLongLongMask(raw())); }

  std::string str() const {
    const Object bytes = owned(PyUnicode_AsUTF8String(owned(PyObject_Str(raw())).raw_));
    return PyBytes_AsString(bytes.raw_);
  }
  std::string repr() const { return owned(PyObject_Repr(raw())).str(); }
  std::string type_name() const { return borrowed(type()).attribute(Name("__name__")).str(); }

 private:
  explicit Object(PyObject* raw) : raw_(raw) {}

  template <class T>
  static T checked(T result) {
    if (result == T(-1) && PyErr_Occurred()) throw PythonError();
    return result;
  }

  PyObject* raw_ = nullptr;
};

// Lets other threads run Python while it lives. No Object may be touched in that time.
class WithoutLock {
 public:
  WithoutLock() : thread_(PyEval_SaveThread()) {}
  WithoutLock(const WithoutLock&) = delete;
  ~WithoutLock() { PyEval_RestoreThread(thread_); }

 private:
  void* thread_;
};

}  // namespace fused_optim::host
