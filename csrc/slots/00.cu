#define FO_SLOT 0
#include "cuda/slot.cuh"
