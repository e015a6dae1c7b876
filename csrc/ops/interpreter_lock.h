// Python's lock, for dropping many tensors at once. torch runs an op without it, and would
// otherwise take and release it for each tensor that only Python still refers to.
#pragma once

namespace fused_optim::ops {

class InterpreterLock {
 public:
  InterpreterLock() = default;
  InterpreterLock(const InterpreterLock&) = delete;
  ~InterpreterLock();
  void take();

 private:
  bool taken_ = false;
  int state_ = 0;
};

}  // namespace fused_optim::ops
