// Converts a rule's moments between float32 and 8 bits, outside a step.
#pragma once

#include "declaration.h"

namespace fused_optim::host {

// The lists have a contiguous CPU tensor for each moment in use. `block_size` elements share a
// scale, and a new block begins after every `width`.
void convert_blocks(const Declaration& rule, uint32_t moments, const Object& values,
                    const Object& codes, const Object& scales, int64_t block_size, int64_t width,
                    bool packs);

}  // namespace fused_optim::host
