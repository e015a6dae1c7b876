#define FO_SLOT 2
#include "cpu/slot.h"
