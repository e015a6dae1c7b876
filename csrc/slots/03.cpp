#define FO_SLOT 3
#include "cpu/slot.h"
