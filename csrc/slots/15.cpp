#define FO_SLOT 15
#include "cpu/slot.h"
