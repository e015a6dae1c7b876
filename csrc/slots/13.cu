#define FO_SLOT 13
#include "cuda/slot.cuh"
