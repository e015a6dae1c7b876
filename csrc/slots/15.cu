#define FO_SLOT 15
#include "cuda/slot.cuh"
