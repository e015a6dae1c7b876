#define FO_SLOT 1
#include "cuda/slot.cuh"
