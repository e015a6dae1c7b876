// What an earlier step validated, so that a step of the same tensors need not do it again.
//
// A memo holds numbers and no tensors. A step compares all of them with what it finds now, and
// validates afresh if anything differs but the address of a gradient. So nothing can go stale.
#pragma once

#include <list>

#include "core/job.h"
#include "request.h"

namespace fused_optim::host {

class Memo {
 public:
  struct Item {
    Device device;
    KernelId kernel;
    Job job;
  };

  // Takes the memo of the last step that began with the same parameter, and hands it back at its
  // end.
  explicit Memo(Request& request);
  ~Memo();

  // If so, the items point at this step's gradients. If not, the memo is empty.
  bool still_holds();
  const Item& item(size_t index) const { return known().parameters[index].item; }

  // A parameter that has just been validated. `block_layout` may be null.
  void add(const Parameter& parameter, const Item& item, const Tensor* block_layout);
  // Ends a step's validation. The memo is of use only if every parameter was added.
  void complete(WrittenRanges written);

 private:
  // All that the validation of a parameter took from its group and its gradient.
  struct Circumstances {
    uint64_t options, seed, position, grad_kind, grad_address;
    bool operator==(const Circumstances&) const = default;
  };

  struct KnownParameter {
    Item item;
    Circumstances circumstances;
    size_t keys_end;
    const PyObject* entry;        // only ever prefetched
    const int64_t* block_layout;  // or null
  };

  struct Key {
    const Name* name;
    const PyObject* object;  // only ever prefetched; null if the state must not have the key
  };

  struct Known {
    const PyObject* first_param = nullptr;
    std::vector<KnownParameter> parameters;
    std::vector<Key> keys;
    std::vector<uint64_t> fingerprints;  // of each parameter, and then of its states
    std::vector<int64_t> numbers;        // each gradient's sizes and strides, and the block layout
    std::optional<WrittenRanges> written;
  };

  Circumstances circumstances_of(const Parameter& parameter) const;
  bool finds_the_same_keys();
  bool finds_the_same_tensors() const;
  bool takes_the_new_gradients();

  const Known& known() const { return taken_.front(); }
  Known& known() { return taken_.front(); }
  static std::list<Known>& pool();

  Request& request_;
  std::list<Known> taken_;
  std::vector<Object> tensors_;  // the parameters and their states, alive while the step runs
};

}  // namespace fused_optim::host
