#define FO_SLOT 3
#include "cuda/slot.cuh"
