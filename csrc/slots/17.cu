#define FO_SLOT 17
#include "cuda/slot.cuh"
