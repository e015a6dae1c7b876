// Refusals, and the names that they give to what they refuse.
#pragma once

#include "python.h"

namespace fused_optim::host {

// The entry point raises it in Python.
struct Error {
  std::string message;
  PyObject* type = PyExc_RuntimeError;
};

// Python can mend these two, so a step reports them by its result while Python may still try.
struct NotPlain : Error {};  // a tensor of a subclass
struct Unfit : Error {};     // a state that is missing, or is not what its group's options ask for

// What a message calls a tensor or an option. The caller has the words: a function says
// "grads[3]", where a class says "grad of parameter 'head.weight' of group 1".
struct Label {
  const char* key;
  PyObject* namer = nullptr;  // takes the key and the index; without it, the key is the name
  int64_t index = 0;          // of the parameter or the group

  std::string text() const {
    if (!namer) return key;
    return Object::owned(PyObject_CallFunction(namer, "sL", key, (long long)index)).str();
  }

  [[noreturn]] __attribute__((cold)) void refuse(const std::string& expected,
                                                 const std::string& got,
                                                 PyObject* type = PyExc_RuntimeError) const {
    throw Error{text() + ": expected " + expected + ", got " + got, type};
  }
};

}  // namespace fused_optim::host
