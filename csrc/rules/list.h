// The list of rules. Kernels, checks, states and checkpoints all follow from it.
#pragma once

#include "adam.h"
#include "adan.h"
#include "lion.h"
#include "muon.h"
#include "selective_adam.h"
#include "sgd.h"

#define FUSED_OPTIM_RULES Adam, SelectiveAdam, Adan, Lion, Sgd, Muon, MuonDescent
