#define FO_SLOT 7
#include "cuda/slot.cuh"
