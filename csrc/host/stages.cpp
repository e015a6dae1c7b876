#include "stages.h"

#include <algorithm>

#include "core/slices.h"

namespace fused_optim::host {
namespace {

// An External stage writes the direction as if it were the weights. The next reads it as a
// gradient.
constexpr int kDirection[] = {kWeight, kGrad};

int half_of(int array) { return array == kWeight || array == kResidual || array == kAverage; }

Order as_first_stage(const Order& whole, Stage::Kind stage) {
  Order first{whole.launcher, whole.kernel, whole.job, whole.settings};
  first.kernel.stage = first.job.stage = stage;
  first.job.ends_step = false;
  first.job.arrays[kAverage] = nullptr;
  return first;
}

}  // namespace

void Stages::add(const Parameter& parameter, Order&& whole, size_t more) {
  const Stage::Kind stage = parameter.first_stage();
  if (stage == Stage::kApply) return whole.launch(more);
  if (stage == Stage::kMeasure) return add_measured(parameter, std::move(whole), more);
  add_external(parameter, std::move(whole));
}

void Stages::add_measured(const Parameter& parameter, Order&& whole, size_t more) {
  whole.job.arrays[kSums] = request_.sums_of(parameter, whole.launcher.device);
  Order measure = as_first_stage(whole, Stage::kMeasure);
  measure.job.state_travels = false;  // it is only read, so the kernel takes it where it lies
  for (ArrayCopy copy : whole.copies) {
    copy.written = false;
    if (copy.array != kAverage) measure.copies.push_back(copy);
  }
  measure.launch(more);
  whole.launcher.reserve(whole.job, whole.copies);
  measured_.reserve(measured_.size() + more + 1);
  measured_.push_back(std::move(whole));
}

void Stages::add_external(const Parameter& parameter, Order&& whole) {
  External& waiting = external_.emplace_back(
      External{parameter.position,
               {as_first_stage(whole, Stage::kExternal),
                {whole.launcher, without_moments(whole.kernel.rule, whole.kernel.format.weight),
                 whole.job, whole.settings}},
               whole.job.size});
  auto& [direct, apply] = waiting.halves;
  direct.job.format.weight = apply.job.grad_storage = StorageId::kBFloat16;
  apply.job.format = apply.kernel.format;
  apply.job.has_direction = true;
  for (int array = 0; array <= kCopy; ++array) {
    waiting.halves[!half_of(array)].job.arrays[array] = nullptr;
  }
  for (const ArrayCopy& copy : whole.copies)
    waiting.halves[half_of(copy.array)].copies.push_back(copy);

  for (const int half : {0, 1}) {
    std::vector<ArrayCopy>& own = waiting.halves[half].copies;
    // A direction is always row-major.
    if (whole.strides && whole.job.size > 0) {
      own.push_back({kDirection[half], *whole.param, whole.strides, kTorch.bfloat16, half == 0});
    }
    whole.launcher.reserve(whole.job, own);
  }
}

void Stages::prepare() {
  if (request_.rule.first_stage() != Stage::kExternal) return;
  std::vector<int64_t> positions, copied;
  for (const External& waiting : external_) {
    positions.push_back(waiting.position);
    if (waiting.is_copied()) copied.push_back(waiting.position);
  }
  const auto number = [](int64_t value) { return Object::of("L", (long long)value); };
  waves_ = request_.waves(Object::tuple(positions, number), Object::tuple(copied, number));
}

void Stages::run() {
  if (request_.rule.first_stage() == Stage::kMeasure) run_measured();
  if (!waves_) return;
  while (const Object wave = waves_.next()) run_wave(wave);
}

void Stages::run_measured() {
  request_.add_up_over_ranks();
  const WithoutLock unlocked;
  size_t more = measured_.size();
  for (Order& order : measured_) order.launch(--more);
  // Each runs all of its jobs the first time.
  for (Order& order : measured_) order.launcher.run();
}

// Python yields (is_last_stage, directions, places), all on one device. A place is a parameter's
// position, where its direction begins, and the first and the number of its elements that are
// stepped.
void Stages::run_wave(const Object& wave) {
  const int half = wave[0].is_true();
  const Tensor directions(expect_tensor(wave[1], {"directions"}), {"directions"});
  const Object places = wave[2];
  Launcher* launcher = nullptr;
  for (int64_t i = 0, count = places.size(); i < count; ++i) {
    const Object place = places[i];
    const int64_t position = place[0].integer(), offset = place[1].integer();
    const int64_t first = place[2].integer(), size = place[3].integer();
    const auto waiting = std::ranges::lower_bound(external_, position, {}, &External::position);
    if (waiting == external_.end() || waiting->position != position) continue;  // no gradient

    Order& whole = waiting->halves[half];
    const bool is_inside = first >= 0 && size >= 0 && first <= whole.job.size - size;
    if (!is_inside || first % kBlockSize != 0 || (size < whole.job.size && waiting->is_copied())) {
      Label{"wave"}.refuse("whole blocks of a parameter", place.repr());
    }
    launcher = &whole.launcher;
    directions.expect_room(kTorch.bfloat16, launcher->device, size, offset);

    Job job = slice_of(whole.job, first, size);
    job.ends_step = half == 1 && (waiting->unfinished -= size) == 0;
    char* direction = directions.data + offset * directions.item_bytes;
    if (!whole.copies.empty() && whole.copies.back().array == kDirection[half]) {
      whole.copies.back().stand_in = direction;
    } else {
      job.arrays[kDirection[half]] = direction;
      job.aligned &= uintptr_t(direction) % 16 == 0;
    }
    launcher->add(whole.kernel, job, whole.settings, whole.copies, count - 1 - i);
  }
  const WithoutLock unlocked;
  if (launcher) launcher->run();
}

}  // namespace fused_optim::host
