// What the host hands to a backend: validated pointers and numbers, and nothing of torch.
#pragma once

#include <vector>

#include "settings.h"

namespace fused_optim {

enum Array {
  kWeight,
  kGrad,
  kMoment,
  kScale = kMoment + kMostMoments,  // of each 8-bit moment
  kResidual = kScale + kMostMoments,
  kAverage,
  kCopy,  // the state that is kWeightLike
  kScalar,
  kSums = kScalar + kMostScalars,  // kMostSums of them, and then the number of elements
  kLineMoment,                     // of the rows and then of the columns, for each factored moment
  kFactors = kLineMoment + 2 * kMostFactored,
  kParts = kFactors + kMostFactored,  // of sums that several tiles share
  kRepeats,  // the step that a function was last given, and how often in a row before that
  kArrayCount,
  // A rule that has these has no factored moments.
  kRowStep = kLineMoment,
  kRowMoment,
  kMask,
  kRowIndex,
  kLrScale,  // a factor for each element of a row
};

// In elements, and for complex numbers in their parts.
struct RowStrides {
  int64_t row, column;
  FO_INLINE int64_t at(int64_t r, int64_t c) const { return r * row + c * column; }
  bool operator==(const RowStrides&) const = default;
};

// Some matrices, or a place among them.
struct Box {
  int64_t matrices, rows, columns;
  FO_INLINE int64_t elements() const { return matrices * rows * columns; }
};

// A parameter as matrices: this rank's part, all of it, and where that part starts.
struct Factored {
  Box own, whole, start;
};

// One parameter. Unless `is_strided`, its arrays are dense and in the same order. Complex numbers
// count as two.
struct Job {
  void* arrays[kArrayCount];
  int64_t size;
  uint64_t step;  // a Number's word, or with `counts_steps` the address of a counter to advance
  uint64_t noise_stream;

  union {
    struct {  // for the row traversal, and `width` also for kLrScale
      RowStrides weight_strides, state_strides, grad_strides;
      int64_t rows, width;
      int64_t candidates;  // rows, or the entries of a sparse gradient
    };
    Factored factored;
  };
  int64_t first_element;  // of a slice in its tensor

  union {
    int32_t tile_rows;    // on the CPU
    uint32_t first_tile;  // on a GPU
  };
  int32_t channels;  // the factored matrices that lie interleaved: 1, unless `channels_last`
  Source step_source;
  FormatId format;  // of the arrays as this stage has them
  StorageId grad_storage;
  Stage::Kind stage;
  bool counts_steps;
  // A step may be several launches, of stages and slices. All of them work from the old counter and
  // scalars, and this last one writes the new.
  bool ends_step;
  bool has_direction;  // in place of a gradient
  bool is_idle;        // it has no gradient, so only its average moves
  bool aligned;        // all element arrays start on 16 bytes
  bool derives_mask;   // the mask starts at zero, and a nonzero gradient sets it
  bool is_strided;
  bool is_vector;      // it has no rows and columns to factor
  bool state_on_host;  // of a GPU's parameter
  bool grad_on_host;   // or it may be
  bool travels;        // what is on the host is worth copying to the GPU

  FO_INLINE bool has_narrow_grad() const { return bytes_of(grad_storage) == 2; }

  // With 8-bit moments, the row traversal begins a new block in each row.
  FO_INLINE int64_t blocks_in_a_row() const { return ceil_div<int64_t>(width, kBlockSize); }

  // Of the weights, the gradient, a moment or the copy.
  FO_INLINE StorageId storage_of(int array) const {
    if (array == kGrad) return grad_storage;
    if (array != kWeight && array != kCopy) return format.state;
    const bool is_wide = array == kCopy && format.weight == StorageId::kMasterBFloat16;
    return is_wide ? StorageId::kFloat32 : format.weight;
  }

  // 0 for an array that has no value for each element.
  FO_INLINE int element_bytes(int array) const {
    if (array < kScale || array == kCopy) return bytes_of(storage_of(array));
    return array == kResidual ? sizeof(uint16_t) : array == kAverage ? sizeof(float) : 0;
  }

  template <class T>
  FO_INLINE T* array(int which) const {
    T* pointer = static_cast<T*>(arrays[which]);
#ifdef __CUDA_ARCH__
    __builtin_assume(__isGlobal(pointer));
#endif
    return pointer;
  }
};

// The jobs that one kernel serves, and the settings of each.
struct Batch {
  KernelId kernel;
  std::vector<Job> jobs;
  std::vector<const Settings*> settings;
};

// One gradient of a norm.
struct NormInput {
  const void* data;
  int64_t size;
  uint32_t first_tile;
  StorageId storage;
};

// A gradient that may have hidden rows, which count as zeros.
struct MaskedNormInput : NormInput {
  const uint8_t* mask;  // without one, the gradient is dense
  int64_t width;
  RowStrides strides;
};

// Where a sum of squares goes.
struct NormOutput {
  void* data;
  bool is_double;
  bool is_final;   // otherwise the sum is passed on to the next gradients
  Number earlier;  // the sum of the gradients before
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
