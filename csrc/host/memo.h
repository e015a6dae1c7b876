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
  struct KnownParameter {
    Item item;
    size_t keys_end, words_end;
    const int64_t* block_layout;
    int block_layout_size;
  };

  struct Known {
    const PyObject* first_param = nullptr;
    std::vector<KnownParameter> parameters;
    std::vector<const Name*> keys;  // of each parameter's state, whether it had them or must not
    std::vector<uint64_t> words;
    std::optional<WrittenRanges> written;
  };

  // Gives `sink` all that the validation of a parameter depended on, until that returns false.
  template <class Sink>
  bool describe(const Parameter& parameter, const KnownParameter& known, size_t first_key,
                Sink sink);
  bool compare();

  const Known& known() const { return taken_.front(); }
  Known& known() { return taken_.front(); }
  static std::list<Known>& pool();

  Request& request_;
  std::list<Known> taken_;
  std::vector<Object> states_;  // alive while the step runs
};

}  // namespace fused_optim::host
