// The functions that _native.py calls. Each takes a Python tuple and returns a Python object.
#pragma once

#include <cstdint>
#include <string>

namespace fused_optim::host {

// 0 for an unknown name.
int64_t entry_point_address(const std::string& name);

}  // namespace fused_optim::host
