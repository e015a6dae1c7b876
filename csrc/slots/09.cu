#define FO_SLOT 9
#include "cuda/slot.cuh"
