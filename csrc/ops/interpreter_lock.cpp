#include "interpreter_lock.h"

// From Python's stable ABI. Weak, because a process without Python may load the ops.
extern "C" {
__attribute__((weak, visibility("default"))) int Py_IsInitialized();
__attribute__((weak, visibility("default"))) int PyGILState_Ensure();
__attribute__((weak, visibility("default"))) void PyGILState_Release(int);
}

namespace fused_optim::ops {

void InterpreterLock::release() {
  if (taken_) PyGILState_Release(state_);
  taken_ = false;
}

void InterpreterLock::take() {
  taken_ = Py_IsInitialized && Py_IsInitialized();
  if (taken_) state_ = PyGILState_Ensure();
}

}  // namespace fused_optim::ops
