// What the ops hand to a backend: validated pointers and numbers, and nothing of torch.
#pragma once

#include <vector>

#include "formats.h"

namespace fused_optim {

constexpr int kMaxStates = 4;

// Flag and Setting are mirrored in torch-ext/fused_optim/_settings.py.
enum Flag : uint32_t {
  kMaximize = 1 << 0,
  kDecoupledDecay = 1 << 1,  // for Adan: no_prox
  kAmsgrad = 1 << 2,
  kSkipZeroGrads = 1 << 3,
  kSkipNonfinite = 1 << 4,
  kStochastic = 1 << 5,
  kMasterWeights = 1 << 6,
  kBFloat16States = 1 << 7,
  kInt8States = 1 << 8,
  kNoBiasCorrection = 1 << 9,
  kPerRowSteps = 1 << 10,
  kGivenStep = 1 << 11,
  kGivenCorrections = 1 << 12,
  kSelective = 1 << 13,
};

enum Setting {
  kBeta1,
  kBeta2,
  kBeta3,
  kEps,
  kWeightDecay,
  kMaxGradNorm,
  kStep,
  kCorrection1,
  kCorrection2,
  kCorrection3Root,
  kSettingCount,
};

// A number is either given, or read from memory on the kernel's device at the time of the step.
enum class Source : uint8_t { kValue, kFloatPointer, kDoublePointer };

FO_INLINE double read_number(uint64_t word, Source source) {
  if (source == Source::kFloatPointer) return *reinterpret_cast<const float*>(word);
  if (source == Source::kDoublePointer) return *reinterpret_cast<const double*>(word);
  return bit_cast<double>(word);
}

struct Number {
  uint64_t word;
  Source source;
  static Number of(double value) { return {bit_cast<uint64_t>(value), Source::kValue}; }
  FO_INLINE double read() const { return read_number(word, source); }
};

// A group's hyperparameters but its learning rate, so that most groups can share one.
struct Settings {
  uint64_t words[kSettingCount];
  Source sources[kSettingCount];
  uint32_t flags;
  FO_INLINE double operator[](Setting s) const { return read_number(words[s], sources[s]); }
  FO_INLINE bool has(Flag flag) const { return flags & flag; }
};

// The numbers that hold for a whole call.
struct Controls {
  Number grad_scale;
  Number found_inf;
  Number grad_norm;
  bool unscales;
};

enum Array {
  kWeight,
  kGrad,
  kState,
  kScale = kState + kMaxStates,
  kResidual = kScale + kMaxStates,
  kRowStep,
  kMask,
  kRowIndex,
  kArrayCount,
};

// One parameter. Its arrays are dense and in the same order; complex numbers count as two.
struct Job {
  void* arrays[kArrayCount];
  int64_t size;
  uint64_t lr;
  uint64_t step;  // the address of a counter to advance, or a value if `step_is_value`
  uint64_t noise_stream;

  // For the row traversal only.
  int64_t width;
  int64_t candidates;  // rows, or the entries of a sparse gradient
  int32_t tile_rows;   // on the CPU
  bool derives_mask;   // the mask starts at zero, and a nonzero gradient sets it
  uint8_t grad_bytes;
  uint8_t unused[2];

  // These share one word, which keeps the upload to a GPU small.
  uint32_t first_tile;
  uint16_t settings;
  Source lr_source;
  bool step_is_value : 1;
  bool narrow_grad : 1;
  bool aligned : 1;  // all element arrays start on 16 bytes

  template <class T>
  FO_INLINE T* array(int which) const {
    T* pointer = static_cast<T*>(arrays[which]);
#ifdef __CUDA_ARCH__
    __builtin_assume(__isGlobal(pointer));
#endif
    return pointer;
  }
};

enum class RuleId : uint8_t { kAdam, kAmsgrad, kAdan };

// The jobs that one kernel serves.
struct Batch {
  RuleId rule;
  FormatId format;
  bool by_rows;
  std::vector<Job> jobs;
};

// One gradient of a norm.
struct NormInput {
  const void* data;
  int64_t size;
  uint32_t first_tile;
  StorageId storage;
};

// Where a device's sum of squares goes.
struct NormOutput {
  void* data;
  bool is_double;
  bool is_final;   // otherwise the sum is passed on to the next device
  Number earlier;  // the sum of the devices before
  Number grad_scale;

  FO_INLINE void write(double sum) const {
    sum += earlier.read();
    const double result = is_final ? sqrt(sum) / grad_scale.read() : sum;
    if (is_double) {
      *static_cast<double*>(data) = result;
    } else {
      *static_cast<float*>(data) = float(result);
    }
  }
};

}  // namespace fused_optim
