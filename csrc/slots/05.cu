#define FO_SLOT 5
#include "cuda/slot.cuh"
