// The list of rules. Kernels, checks, states and checkpoints all follow from it.
//
// Each file in slots/ compiles the rule with its number, so an edit to one rule recompiles no
// other.
#pragma once

// clang-format off
#if FO_SLOT == 0
#include "adam.h"
#define FO_RULE Adam
#elif FO_SLOT == 1
#include "selective_adam.h"
#define FO_RULE SelectiveAdam
#elif FO_SLOT == 2
#include "adan.h"
#define FO_RULE Adan
#elif FO_SLOT == 3
#include "lion.h"
#define FO_RULE Lion
#elif FO_SLOT == 4
#include "sgd.h"
#define FO_RULE Sgd
#elif FO_SLOT == 5
#include "muon.h"
#define FO_RULE Muon
#elif FO_SLOT == 6
#include "schedule_free.h"
#define FO_RULE ScheduleFree
#elif FO_SLOT == 7
#include "lamb.h"
#define FO_RULE Lamb
#elif FO_SLOT == 8
#include "adafactor.h"
#define FO_RULE Adafactor
#elif FO_SLOT == 9
#include "prodigy.h"
#define FO_RULE Prodigy
#elif FO_SLOT == 10
#include "came.h"
#define FO_RULE Came
#elif FO_SLOT == 11
#include "ademamix.h"
#define FO_RULE AdEMAMix
#elif FO_SLOT == 12
#include "rmsprop.h"
#define FO_RULE RmsProp
#elif FO_SLOT == 13
#include "adagrad.h"
#define FO_RULE Adagrad
#elif FO_SLOT == 14
#include "radam.h"
#define FO_RULE RAdam
#endif
// clang-format on
