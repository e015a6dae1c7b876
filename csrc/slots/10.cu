#define FO_SLOT 10
#include "cuda/slot.cuh"
