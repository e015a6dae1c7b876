#define FO_SLOT 7
#include "cpu/slot.h"
