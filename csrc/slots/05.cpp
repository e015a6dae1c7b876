#define FO_SLOT 5
#include "cpu/slot.h"
