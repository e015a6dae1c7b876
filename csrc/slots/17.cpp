#define FO_SLOT 17
#include "cpu/slot.h"
