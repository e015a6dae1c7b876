#define FO_SLOT 8
#include "cuda/slot.cuh"
