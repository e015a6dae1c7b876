#include "passes.h"

#include <algorithm>

namespace fused_optim::host {
namespace {

// The first pass writes the direction as if it were the weights. The second reads it as a gradient.
constexpr int kDirection[] = {kWeight, kGrad};

int pass_of(int array) { return array == kWeight || array == kResidual || array == kAverage; }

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

  Job& descent = waiting.halves[1].job;
  descent.narrow_grad = true;
  // The first pass has advanced the counter.
  if (std::exchange(descent.counts_steps, false)) descent.step_source = Source::kFloatPointer;

  for (const int pass : {0, 1}) {
    std::vector<ArrayCopy>& own = waiting.halves[pass].copies;
    // A direction is always row-major.
    if (strides && job.size > 0) {
      own.push_back({kDirection[pass], *param, strides, kTorch.bfloat16, pass == 0});
    }
    launcher.reserve(own);
  }
}

void Passes::prepare(const Request& request) {
  const Object positions = Object::owned(PyTuple_New(waiting_.size()));
  for (size_t i = 0; i < waiting_.size(); ++i) {
    Object position = Object::owned(Py_BuildValue("L", (long long)waiting_[i].position));
    PyTuple_SetItem(positions.raw(), i, position.release());
  }
  stages_ = request.stages(positions);
}

void Passes::run() {
  if (!stages_) return;
  while (const Object stage = stages_.next()) run_stage(stage);
}

// A stage is (pass, directions, positions, offsets), and all on one device.
void Passes::run_stage(const Object& stage) {
  const int pass = stage[0].is_true();
  const Object positions = stage[2], offsets = stage[3];
  const Tensor directions(expect_tensor(stage[1], {"directions"}), {"directions"});
  Launcher* launcher = nullptr;
  for (int64_t i = 0, count = positions.size(); i < count; ++i) {
    const int64_t position = positions[i].integer(), offset = offsets[i].integer();
    const auto waiting = std::ranges::lower_bound(waiting_, position, {}, &Waiting::position);
    if (waiting == waiting_.end() || waiting->position != position) continue;  // it has no gradient
    auto& [kernel, job, copies] = waiting->halves[pass];
    launcher = &waiting->launcher;
    directions.expect_room(kTorch.bfloat16, launcher->device, job.size, offset);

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
