// An op's arguments, read from a Python tuple of tuples instead of the dispatcher's stack.
// _loan.py is the other half. docs/architecture.md says why, and what this assumes.
#pragma once

#include "interpreter_lock.h"
#include "tensor_list.h"

namespace fused_optim::ops {

// It gives the arguments in the order of the op's schema, as `Arguments` does.
class Loan {
 public:
  // The stack holds the tuple's address. Python's lock is held until `close`.
  explicit Loan(StableIValue* stack);

  TensorList tensors();
  TensorList optional_tensor() { return tensors(); }
  std::vector<int64_t> integers();
  std::vector<double> reals();

  // Whether all arguments were plain. If not, none of them may be used.
  bool close();

 private:
  // In the order of _loan.py's `_Plain`.
  enum Fact { kKeysWord, kTensorType, kParameterType, kCpuKeys, kCudaKeys };

  template <class T, class Convert>
  std::vector<T> next_tuple(Convert convert);

  InterpreterLock lock_;
  void* tuples_;
  ptrdiff_t taken_ = 0;
  std::vector<int64_t> facts_;
  bool plain_ = true;
};

}  // namespace fused_optim::ops
