#define FO_SLOT 16
#include "cuda/slot.cuh"
