#define FO_SLOT 4
#include "cuda/slot.cuh"
