#include "passes.h"

#include <algorithm>

#include "core/slices.h"

namespace fused_optim::host {
namespace {

// The first pass writes the direction as if it were the weights. The second reads it as a gradient.
constexpr int kDirection[] = {kWeight, kGrad};

int pass_of(int array) { return array == kWeight || array == kResidual || array == kAverage; }

Object tuple_of(const std::vector<int64_t>& numbers) {
  Object tuple = Object::owned(PyTuple_New(numbers.size()));
  for (size_t i = 0; i < numbers.size(); ++i) {
    PyTuple_SetItem(tuple.raw(), i,
                    Object::owned(Py_BuildValue("L", (long long)numbers[i])).release());
  }
  return tuple;
}

}  // namespace

void Passes::add(const Parameter& parameter, Launcher& launcher, KernelId kernel, const Job& job,
                 const Settings* settings, const std::vector<ArrayCopy>& copies,
                 const Tensor* param, const int64_t* strides) {
  const KernelId second{parameter.group.rule->second_pass, 0, kernel.format};
  Waiting& waiting = waiting_.emplace_back(
      Waiting{parameter.position, launcher, settings, {{kernel, job, {}}, {second, job, {}}}});
  for (int array = 0; array < kArrayCount; ++array) {
    waiting.halves[!pass_of(array)].job.arrays[array] = nullptr;
  }
  for (const ArrayCopy& copy : copies) waiting.halves[pass_of(copy.array)].copies.push_back(copy);

  waiting.halves[1].job.narrow_grad = true;
  only_read_counter(waiting.halves[1].job);

  for (const int pass : {0, 1}) {
    std::vector<ArrayCopy>& own = waiting.halves[pass].copies;
    // A direction is always row-major.
    if (strides && job.size > 0) {
      own.push_back({kDirection[pass], *param, strides, kTorch.bfloat16, pass == 0});
    }
    launcher.reserve(job, own);
  }
}

void Passes::prepare(const Request& request) {
  std::vector<int64_t> positions, copied;
  for (const Waiting& waiting : waiting_) {
    positions.push_back(waiting.position);
    if (waiting.is_copied()) copied.push_back(waiting.position);
  }
  stages_ = request.stages(tuple_of(positions), tuple_of(copied));
}

void Passes::run() {
  if (!stages_) return;
  while (const Object stage = stages_.next()) run_stage(stage);
}

// A stage is (pass, directions, places), and all on one device. A place is a parameter's position,
// where its direction begins, and the first and the number of its elements that are stepped.
void Passes::run_stage(const Object& stage) {
  const int pass = stage[0].is_true();
  const Tensor directions(expect_tensor(stage[1], {"directions"}), {"directions"});
  const Object places = stage[2];
  Launcher* launcher = nullptr;
  for (int64_t i = 0, count = places.size(); i < count; ++i) {
    const Object place = places[i];
    const int64_t position = place[0].integer(), offset = place[1].integer();
    const int64_t first = place[2].integer(), size = place[3].integer();
    const auto waiting = std::ranges::lower_bound(waiting_, position, {}, &Waiting::position);
    if (waiting == waiting_.end() || waiting->position != position) continue;  // it has no gradient

    auto& [kernel, whole, copies] = waiting->halves[pass];
    const bool is_inside = first >= 0 && size >= 0 && first <= whole.size - size;
    if (!is_inside || first % kBlockSize != 0 || (size < whole.size && waiting->is_copied())) {
      Label{"stage"}.refuse("whole blocks of a parameter", place.repr());
    }
    launcher = &waiting->launcher;
    directions.expect_room(kTorch.bfloat16, launcher->device, size, offset);

    Job job = slice_of(whole, kernel, first, size);
    char* direction = directions.data + offset * directions.item_bytes;
    if (!copies.empty() && copies.back().array == kDirection[pass]) {
      copies.back().stand_in = direction;
    } else {
      job.arrays[kDirection[pass]] = direction;
      job.aligned &= uintptr_t(direction) % 16 == 0;
    }
    launcher->add(kernel, job, waiting->settings, copies, count - 1 - i);
  }
  const WithoutLock unlocked;
  if (launcher) launcher->run();
}

}  // namespace fused_optim::host
