#include "stages.h"

#include <algorithm>

#include "core/factors.h"
#include "core/slices.h"

namespace fused_optim::host {
namespace {

// An External stage writes the direction as if it were the weights. The next reads it as a
// gradient.
constexpr int kDirection[] = {kWeight, kGrad};

int half_of(int array) { return array == kWeight || array == kResidual || array == kAverage; }

Order as_earlier_stage(const Order& whole, Stage::Kind stage) {
  Order first{whole.launcher, whole.kernel, whole.job, whole.settings};
  first.kernel.stage = first.job.stage = stage;
  first.job.ends_step = false;
  first.job.arrays[kAverage] = nullptr;
  return first;
}

bool is_read(int array, Stage::Reads reads) {
  if (array == kGrad || array > kCopy) return true;
  if (array == kWeight || array == kResidual) return reads != Stage::kGradient;
  return array != kAverage && reads == Stage::kEverything;
}

bool is_line_moment(int array) { return array >= kLineMoment && array < kFactors; }

// A stage that sums writes no array of the parameter, and what comes after it only the lines'.
Order as_summing_stage(const Order& whole, const Stage& stage, bool advances_factors) {
  Order own = as_earlier_stage(whole, stage.kind);
  own.kernel.advances_factors = advances_factors;
  own.job.travels = false;  // it is only read, so the kernel takes it where it lies
  if (stage.reads != Stage::kEverything) {
    own.kernel.moments = 0;
    own.job.format.state = StorageId::kFloat32;
  }
  for (int array = 0; array <= kCopy; ++array) {
    if (!is_read(array, stage.reads)) own.job.arrays[array] = nullptr;
  }
  for (ArrayCopy copy : whole.copies) {
    copy.written = advances_factors;
    if (is_line_moment(copy.array) == advances_factors && is_read(copy.array, stage.reads)) {
      own.copies.push_back(copy);
    }
  }
  return own;
}

int64_t bytes_of_real(const Job& job) { return job.format.weight == StorageId::kFloat64 ? 8 : 4; }

// A vector has no second factored moment.
int count_factored_moments(const Job& job, const RuleInfo& rule) {
  const auto factors = [](const Stage& stage) { return is_factoring(stage.kind); };
  return job.is_vector ? 1 : int(std::ranges::count_if(rule.stages, factors));
}

}  // namespace

void Stages::add(const Parameter& parameter, Order&& whole, size_t more) {
  const Stage::Kind stage = parameter.first_stage();
  if (stage == Stage::kApply) return whole.launch(more);
  if (only_sums(stage)) return add_measured(parameter, std::move(whole), more);
  add_external(parameter, std::move(whole));
}

void Stages::add_measured(const Parameter& parameter, Order&& whole, size_t more) {
  const Device device = whole.launcher.device;
  Job& job = whole.job;
  double* sums = request_.sums_of(parameter, device);
  job.arrays[kSums] = sums;
  for (const DeclaredState& state : request_.rule.states) {
    if (state.extent == kForAll)
      job.arrays[state.array] = sums + kMostSums + 1 + state.array - kScalar;
  }
  if (request_.rule.is_factored() && request_.sharding_of(parameter)) {
    const int32_t dtype = bytes_of_real(job) == 8 ? kTorch.float64 : kTorch.float32;
    for (int k = 0; k < count_factored_moments(job, request_.rule.info); ++k) {
      job.arrays[kFactors + k] =
          request_.line_sums_of(parameter, k, device, dtype, count_of_sums(job.factored.whole));
    }
  }
  whole.launcher.reserve(job, whole.copies, true);
  measured_.reserve(measured_.size() + more + 1);
  measured_.push_back(std::move(whole));
}

void Stages::add_external(const Parameter& parameter, Order&& whole) {
  External& waiting = external_.emplace_back(
      External{parameter.position,
               {as_earlier_stage(whole, Stage::kExternal),
                {whole.launcher, without_moments(whole.kernel.rule, whole.kernel.format.weight),
                 whole.job, whole.settings}},
               whole.job.size});
  auto& [direct, apply] = waiting.halves;
  direct.job.format.weight = apply.job.grad_storage = StorageId::kBFloat16;
  apply.job.format = apply.kernel.format;
  apply.job.has_direction = true;
  apply.job.grad_on_host = false;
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
    whole.launcher.reserve(whole.job, own, false);
  }
}

// In one allocation for each device. A sharded parameter has its sums in Python's tensors.
void Stages::make_room_for_lines() {
  // Gives the bytes of a device's jobs. With `memory`, it also places them there.
  const auto lay_out = [&](const Launcher& launcher, char* memory) {
    int64_t used = 0;
    for (Order& order : measured_) {
      if (&order.launcher != &launcher) continue;
      Job& job = order.job;
      const auto place = [&](int array, int64_t count) {
        if (memory && count > 0) job.arrays[array] = memory + used;
        used += aligned_for_factors(count) * bytes_of_real(job);
      };
      for (int k = 0; k < count_factored_moments(job, request_.rule.info); ++k) {
        if (!job.arrays[kFactors + k]) place(kFactors + k, count_of_sums(job.factored.whole));
      }
      place(kParts, Tiling(job, !launcher.device.is_cpu()).parts(job.factored.own));
    }
    return used;
  };
  std::vector<const Launcher*> served;
  for (const Order& order : measured_) {
    if (std::ranges::count(served, &order.launcher) > 0) continue;
    served.push_back(&order.launcher);
    const int64_t bytes = lay_out(order.launcher, nullptr);
    if (bytes == 0) continue;
    line_sums_.push_back(allocate_bytes(bytes, order.launcher.device));
    lay_out(order.launcher, static_cast<char*>(data_of(line_sums_.back())));
  }
}

void Stages::prepare() {
  if (request_.rule.is_factored()) make_room_for_lines();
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
  if (only_sums(request_.rule.first_stage())) run_measured();
  if (!waves_) return;
  while (const Object wave = waves_.next()) run_wave(wave);
}

void Stages::run_measured() {
  for (const Stage& stage : request_.rule.info.stages) {
    run_stage(stage, false);
    if (stage.kind == Stage::kMeasure) request_.add_up_sums();
    if (!is_factoring(stage.kind)) continue;
    request_.add_up_line_sums(factored_moment_of(stage.kind));
    run_stage(stage, true);
  }
}

void Stages::run_stage(const Stage& stage, bool advances_factors) {
  const WithoutLock unlocked;
  size_t more = measured_.size();
  for (Order& whole : measured_) {
    --more;
    if (stage.kind == Stage::kApply) {
      whole.launch(more);
    } else if (stage.kind != Stage::kFactorSecond || !whole.job.is_vector) {
      as_summing_stage(whole, stage, advances_factors).launch(more);
    }
  }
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
