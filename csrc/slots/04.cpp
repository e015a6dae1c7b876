#define FO_SLOT 4
#include "cpu/slot.h"
