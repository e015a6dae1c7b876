#define FO_SLOT 1
#include "cpu/slot.h"
