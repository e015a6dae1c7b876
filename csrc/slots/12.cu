#define FO_SLOT 12
#include "cuda/slot.cuh"
