#define FO_SLOT 0
#include "cpu/slot.h"
