// The weights' float32 average.
#pragma once

#include "portable.h"

namespace fused_optim {

// decay * average + rate * weight would drift, as the two factors do not add up to 1 exactly. The
// comparisons serve an infinite weight and a decay of 0.
FO_INLINE float moved_average(float average, float weight, float rate) {
  const float moved = average + rate * (weight - average);
  return (weight == average) | (rate == 1) ? weight : moved;
}

}  // namespace fused_optim
