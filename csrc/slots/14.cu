#define FO_SLOT 14
#include "cuda/slot.cuh"
