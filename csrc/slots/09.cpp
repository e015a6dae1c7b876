#define FO_SLOT 9
#include "cpu/slot.h"
