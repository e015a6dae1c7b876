#define FO_SLOT 11
#include "cuda/slot.cuh"
