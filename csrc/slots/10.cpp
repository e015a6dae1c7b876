#define FO_SLOT 10
#include "cpu/slot.h"
