#define FO_SLOT 13
#include "cpu/slot.h"
