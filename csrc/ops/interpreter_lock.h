// Python's lock, for dropping many tensors at once. torch runs an op without it, and would
// otherwise take and release it for each tensor that only Python still refers to.
#pragma once

// From Python's stable ABI. Weak, because a process without Python may load the ops.
extern "C" {
__attribute__((weak, visibility("default"))) int Py_IsInitialized();
__attribute__((weak, visibility("default"))) int PyGILState_Ensure();
__attribute__((weak, visibility("default"))) void PyGILState_Release(int);
}

namespace fused_optim::ops {

class InterpreterLock {
 public:
  InterpreterLock() = default;
  InterpreterLock(const InterpreterLock&) = delete;
  ~InterpreterLock() {
    if (taken_) PyGILState_Release(state_);
  }

  void take() {
    taken_ = Py_IsInitialized && Py_IsInitialized();
    if (taken_) state_ = PyGILState_Ensure();
  }

 private:
  bool taken_ = false;
  int state_ = 0;
};

}  // namespace fused_optim::ops
