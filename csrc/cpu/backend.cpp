// Chooses the instruction set, and runs its kernels on the tiles of all tensors.
#include "backend.h"

#include <algorithm>
#include <cstdlib>

#include "factors.h"
#include "kernels.h"
#include "tile_queue.h"

namespace fused_optim::cpu {
namespace {

constexpr const char* kSetNames[] = {nullptr, "baseline", "avx2", "avx512"};

bool runs_here([[maybe_unused]] InstructionSet set) {
#ifdef __x86_64__
  if (set == InstructionSet::kAvx2) return __builtin_cpu_supports("avx2");
  if (set == InstructionSet::kAvx512) {
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  }
#endif
  return set == InstructionSet::kBaseline;
}

InstructionSet choose_set() {
  const char* forced = std::getenv("FUSED_OPTIM_CPU");
  for (const auto set :
       {InstructionSet::kAvx512, InstructionSet::kAvx2, InstructionSet::kBaseline}) {
    if (runs_here(set) && (!forced || !*forced || !strcmp(forced, kSetNames[int(set)]))) return set;
  }
  return InstructionSet::kNone;
}

struct Work {
  const std::vector<Job>& jobs;
  Kernels kernels;
  MomentKinds kinds;
  std::vector<AnyPlan> plans{};
  TileQueue queue{};

  void run_span(size_t i, int64_t first, int64_t end, void* out) const {
    if (!kernels.is_widened) return kernels.span(jobs[i], plans[i], first, end, out);
    widened_span(jobs[i], plans[i], kernels.span, kinds, first, end, out);
  }
  void run_dense(size_t i, int64_t tile, double* sums) const {
    run_span(i, tile * kTileElements, smaller((tile + 1) * kTileElements, jobs[i].size), sums);
  }
};

void step_rows(const Work& work, Threads threads) {
  const auto has_row_work = [](const Job& job) {
    return job.derives_mask || job.arrays[kRowStep] || job.arrays[kRowMoment];
  };
  if (std::ranges::any_of(work.jobs, has_row_work)) {
    work.queue.run(threads, [&](size_t i, int64_t tile, int64_t) {
      work.kernels.prepare_rows(work.jobs[i], work.plans[i], tile);
    });
  }
  work.queue.run(threads, [&](size_t i, int64_t tile, int64_t) {
    if (!work.kernels.is_widened) return work.kernels.rows(work.jobs[i], work.plans[i], tile);
    widened_rows(work.jobs[i], work.plans[i], work.kernels.row_span, work.kinds, tile);
  });
}

// Sums for each tile, added in order, do not depend on which thread took which.
void measure(const Work& work, Threads threads) {
  std::vector<std::array<double, kMostSums>> sums(work.queue.size());
  work.queue.run(threads, [&](size_t i, int64_t tile, int64_t number) {
    std::array<double, kMostSums> own{};  // threads would fight over the lines of `sums`
    work.run_dense(i, tile, own.data());
    sums[number] = own;
  });
  for (size_t i = 0; i < work.jobs.size(); ++i) {
    double* totals = work.jobs[i].array<double>(kSums);
    for (int64_t number = work.queue.start_of(i); number < work.queue.start_of(i + 1); ++number) {
      for (int k = 0; k < kMostSums; ++k) totals[k] += sums[number][k];
    }
    totals[kMostSums] = double(work.jobs[i].size);
  }
}

void factor(const Work& work, Threads threads) {
  work.queue.run(threads, [&](size_t i, int64_t tile, int64_t) {
    sum_lines(work.jobs[i], tile, [&work, i](int64_t first, int64_t end, void* terms) {
      work.run_span(i, first, end, terms);
    });
  });
  work.queue.run(threads, [&](size_t i, int64_t tile, int64_t) { join_lines(work.jobs[i], tile); });
}

void advance(const Work& work, Threads threads) {
  work.queue.run(threads, [&](size_t i, int64_t tile, int64_t) {
    advance_lines(work.jobs[i], work.plans[i].as<PlanHead>().factoring, tile);
  });
}

int64_t cut_into_tiles(Job& job, KernelId id) {
  if (id.by_rows) return RowTile::cut(job);
  if (id.advances_factors) return count_advancing_tiles(job);
  if (is_factoring(id.stage)) return Tiling(job, false).tiles;
  return ceil_div(job.size, kTileElements);
}

void step_dense(const Work& work, Threads threads) {
  work.queue.run(threads, [&](size_t i, int64_t tile, int64_t) {
    const PlanHead& plan = work.plans[i].as<PlanHead>();
    if (!plan.skipped) work.run_dense(i, tile, nullptr);
    // The tile's weights are still in the cache.
    if (plan.averages) average_tile(work.jobs[i], plan.average_rate, tile);
  });
}

}  // namespace

InstructionSet chosen_set() {
  static const InstructionSet set = choose_set();
  return set;
}

const char* instruction_set() { return kSetNames[int(chosen_set())]; }

void step(Batch& batch, const Controls& controls, Threads threads) {
  const KernelId id = batch.kernel;
  Work work{batch.jobs, kernel_finders[id.rule](id), id.kinds()};
  work.plans.resize(batch.jobs.size());
  for (size_t i = 0; i < batch.jobs.size(); ++i) {
    Job& job = batch.jobs[i];
    work.kernels.make_plan(job, *batch.settings[i], controls, work.plans[i]);
    const PlanHead& plan = work.plans[i].as<PlanHead>();
    const int64_t tiles = cut_into_tiles(job, id);
    work.queue.add(!plan.skipped || plan.averages ? tiles : 0,
                   id.by_rows ? job.candidates * job.width : job.size);
  }
  if (id.by_rows) return step_rows(work, threads);
  if (is_factoring(id.stage)) return (id.advances_factors ? advance : factor)(work, threads);
  (id.stage == Stage::kMeasure ? measure : step_dense)(work, threads);
}

void sum_duplicates(const Duplicates& duplicates, Threads threads) {
  TileQueue queue;
  queue.add(duplicates.chunks(), duplicates.count * duplicates.width);
  for (const int pass : {0, 1}) {
    queue.run(threads, [&](size_t, int64_t chunk, int64_t) {
      duplicates.run_pass(pass, chunk, 0, duplicates.width);
    });
  }
}

}  // namespace fused_optim::cpu
