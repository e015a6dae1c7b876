#define FO_SLOT 12
#include "cpu/slot.h"
