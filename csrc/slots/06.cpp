#define FO_SLOT 6
#include "cpu/slot.h"
