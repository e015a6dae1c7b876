#define FO_SLOT 14
#include "cpu/slot.h"
