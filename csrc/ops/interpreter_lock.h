// Python's lock, which torch does not hold while it runs an op.
#pragma once

namespace fused_optim::ops {

class InterpreterLock {
 public:
  InterpreterLock() = default;
  InterpreterLock(const InterpreterLock&) = delete;
  ~InterpreterLock() { release(); }
  void take();
  void release();

 private:
  bool taken_ = false;
  int state_ = 0;
};

}  // namespace fused_optim::ops
