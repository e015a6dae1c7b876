#define FO_SLOT 8
#include "cpu/slot.h"
