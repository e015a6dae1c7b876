#define FO_SLOT 6
#include "cuda/slot.cuh"
