#define FO_SLOT 2
#include "cuda/slot.cuh"
