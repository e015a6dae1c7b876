#define FO_SLOT 11
#include "cpu/slot.h"
