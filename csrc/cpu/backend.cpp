// Chooses the instruction set, and runs its kernels on the tiles of all tensors.
#include "backend.h"

#include <cstdlib>
#include <numeric>

#include "core/row_states.h"
#include "kernels.h"
#include "tile_queue.h"

namespace fused_optim::cpu {
namespace {

struct InstructionSet {
  const char* name;
  const Kernels* kernels;
  bool runs_here;
};

InstructionSet choose_instruction_set() {
  const InstructionSet best_first[] = {
#ifdef __x86_64__
      {"avx512", &kAvx512,
       __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")},
      {"avx2", &kAvx2, __builtin_cpu_supports("avx2") != 0},
#endif
      {"baseline", &kBaseline, true},
  };
  const char* forced = std::getenv("FUSED_OPTIM_CPU");
  for (const InstructionSet& set : best_first) {
    if (set.runs_here && (!forced || !*forced || !strcmp(forced, set.name))) return set;
  }
  return {};
}

const InstructionSet& chosen() {
  static const InstructionSet set = choose_instruction_set();
  return set;
}

// Derives the mask from the gradient and advances the rows' own states, as far as the job has them.
// The first slice of a row does so for the whole row.
template <class K>
void prepare_rows(const Job& job, const PlanFor<K>& plan, int64_t index) {
  const RowTile tile = RowTile::at(job, uint32_t(index));
  if (tile.first_column != 0) return;
  const RowSelection selection = RowSelection::of(job);
  for (int64_t i = tile.first_candidate; i < tile.first_candidate + tile.rows; ++i) {
    if (job.derives_mask) {
      visit_grad_bits(job, [&](auto any) {
        const auto* grads = job.array<decltype(any)>(kGrad) + job.grad_strides.at(i, 0);
        const int64_t stride = job.grad_strides.column;
        for (int64_t column = 0; column < job.width; ++column) any |= grads[column * stride];
        job.array<uint8_t>(kMask)[i] = is_nonzero(any);
      });
    }
    if (!(K::kHasRowSquares || job.arrays[kRowStep]) || !selection.is_visible(i)) continue;
    const int64_t row = selection.row(i);
    advance_row<K>(job, plan, row,
                   K::kHasRowSquares ? sum_row_squares<K>(job, plan, i, row, 0, 1) : 0);
  }
}

// `prepare` is null for a rule that steps every element.
template <class Plan>
void step_with(Batch& batch, const Controls& controls, Threads threads,
               void (*prepare)(const Job&, const Plan&, int64_t)) {
  std::vector<Job>& jobs = batch.jobs;
  std::vector<Plan> plans;
  plans.reserve(jobs.size());
  TileQueue queue;
  bool has_row_work = false;
  for (size_t i = 0; i < jobs.size(); ++i) {
    Job& job = jobs[i];
    plans.push_back(Plan::make(job, *batch.settings[i], controls));
    const int64_t tiles = prepare ? RowTile::cut(job) : ceil_div(job.size, kTileElements);
    const bool has_work = !plans[i].skipped || plans[i].averages;
    queue.add(has_work ? tiles : 0, prepare ? job.candidates * job.width : job.size);
    has_row_work |= job.derives_mask || job.arrays[kRowStep] || job.arrays[kRowSquare];
  }
  if (prepare && has_row_work) {
    queue.run(threads, [&](size_t i, int64_t tile, int64_t) { prepare(jobs[i], plans[i], tile); });
  }
  const TileKernel kernel = chosen().kernels->find(batch.kernel);
  queue.run(threads, [&](size_t i, int64_t tile, int64_t) { kernel(jobs[i], &plans[i], tile); });
}

}  // namespace

const char* instruction_set() { return chosen().name; }

void step(Batch& batch, const Controls& controls, Threads threads) {
  Rules::visit_kernel(batch.kernel, [&](auto kernel) {
    using K = decltype(kernel);
    if constexpr (K::Rule::kByRows) {
      step_with<PlanFor<K>>(batch, controls, threads, prepare_rows<K>);
    } else {
      step_with<PlanFor<K>>(batch, controls, threads, nullptr);
    }
  });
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

double sum_of_squares(const std::vector<MaskedNormInput>& inputs, Threads threads) {
  TileQueue queue;
  for (const NormInput& input : inputs) queue.add(ceil_div(input.size, kTileElements), input.size);
  // A sum per tile, added in order, does not depend on which thread took which.
  std::vector<double> sums(queue.size());
  queue.run(threads, [&](size_t i, int64_t tile, int64_t number) {
    sums[number] = chosen().kernels->sum_of_squares(inputs[i], tile);
  });
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

}  // namespace fused_optim::cpu
