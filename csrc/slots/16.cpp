#define FO_SLOT 16
#include "cpu/slot.h"
