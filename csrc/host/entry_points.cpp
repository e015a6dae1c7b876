#include "entry_points.h"

#include "backends.h"
#include "blocks.h"
#include "cpu/backend.h"
#include "dtypes.h"
#include "matrices.h"
#include "norm.h"
#include "step.h"

namespace fused_optim::host {
namespace {

// (facts) -> the declarations
Object start(const Object& arguments) {
  bind_to_torch(arguments[0]);
  return describe_rules();
}

// _step/request.py says what each means.
enum Outcome { kStepped, kHasSubclass, kNeedsState };

Outcome try_step(Request& request) {
  std::optional<Step> validated;
  try {
    if (!request.gather()) return kHasSubclass;
    // The norm comes first, so that a GPU works on it while the states are validated.
    request.measure();
    validated.emplace(request);
  } catch (const NotPlain&) {
    return kHasSubclass;
  } catch (const Unfit&) {
    if (request.may_fit) return kNeedsState;
    throw;
  }
  if (request.rehearses) return kStepped;
  // After this Python runs only between stages, and it holds Ctrl-C back meanwhile.
  request.commit();
  validated->run();
  return kStepped;
}

// (request) -> its outcome
Object step(const Object& arguments) {
  Request request(arguments[0]);
  return Object::of("i", try_step(request));
}

// (rule, a parameter, is_stochastic, master_weights, state_dtype's place) -> each state's dtype
Object state_dtypes(const Object& arguments) {
  const Tensor param(expect_tensor(arguments[1], {"param"}), {"param"});
  const Precision precision{arguments[2].is_true(), arguments[3].is_true(),
                            StateDtype(arguments[4].integer())};
  std::vector<State> states;
  for (const State& state : find_rule(arguments[0].str())->states) {
    if (state.extent != kForAll) states.push_back(state);
  }
  return Object::tuple(states, [&](const State& state) {
    return Object::of("s", dtype_name(dtype_for(state, param, precision)).c_str());
  });
}

// (grads, grad_scale, name_tensor) -> the norm. A gradient that is None is left out.
Object norm(const Object& arguments) {
  const Object objects = arguments[0], scale = arguments[1], namer = arguments[2];
  Claims claims(false);
  std::vector<const Tensor*> grads;
  for (int64_t index = 0, count = objects.size(); index < count; ++index) {
    const Label label{"grad", namer.raw(), index};
    const Object grad = objects[index];
    if (grad) grads.push_back(&claims.hold(claims.expect(grad, label), label));
  }
  return measure_norm(grads,
                      scale ? read_number(scale, {"grad_scale"}, nullptr, claims) : Given{1});
}

// (rule, group) -> None, unless it refuses an option
Object check_group(const Object& arguments) {
  Claims claims(false);
  GroupReader(*find_rule(arguments[0].str()), claims).read(arguments[1], {""});
  return Object::none();
}

// (rule, a bit for each of its moments that is there, values, codes, scales, block_size, width,
// packs) -> None
Object convert(const Object& arguments) {
  convert_blocks(*find_rule(arguments[0].str()), uint32_t(arguments[1].integer()), arguments[2],
                 arguments[3], arguments[4], arguments[5].integer(), arguments[6].integer(),
                 arguments[7].is_true());
  return Object::none();
}

// (directions, offsets, batch, sums, scaling, factors or None, goes_in) -> None
Object move(const Object& arguments) {
  const Object scaling = arguments[4];
  move_matrices(arguments[0], arguments[1], arguments[2], arguments[3],
                {scaling[0].real(), scaling[1].real(), scaling[2].real(), scaling[3].real()},
                arguments[5], arguments[6].is_true());
  return Object::none();
}

// (left, right, out, is_transposed, terms) -> None
Object multiply(const Object& arguments) {
  multiply_symmetric(arguments[0], arguments[1], arguments[2], arguments[3].is_true(),
                     arguments[4]);
  return Object::none();
}

Device gpu_at(const Object& index) { return {kTorch.cuda, int32_t(index.integer())}; }

// (index of the GPU, address, bytes) -> the GPU's address for them
Object pin_memory(const Object& arguments) {
  void* memory = reinterpret_cast<void*>(arguments[1].integer());
  return Object::of("L", (long long)pin(gpu_at(arguments[0]), memory, arguments[2].integer()));
}

// (index of the GPU, address) -> None
Object unpin_memory(const Object& arguments) {
  const Device gpu = gpu_at(arguments[0]);
  void* memory = reinterpret_cast<void*>(arguments[1].integer());
  {
    const WithoutLock unlocked;
    unpin(gpu, memory);
  }
  return Object::none();
}

// () -> its name
Object cpu_instruction_set(const Object&) {
  require_backend(Device::cpu());
  return Object::of("s", cpu::instruction_set());
}

template <Object (*Function)(const Object&)>
PyObject* guarded(PyObject* arguments) {
  try {
    return Function(Object::borrowed(arguments)).release();
  } catch (const PythonError&) {
  } catch (const Error& error) {
    PyErr_SetString(error.type, error.message.c_str());
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  }
  return nullptr;
}

}  // namespace

int64_t entry_point_address(const std::string& name) {
  const std::pair<const char*, PyObject* (*)(PyObject*)> entry_points[] = {
      {"start", guarded<start>},
      {"step", guarded<step>},
      {"state_dtypes", guarded<state_dtypes>},
      {"norm", guarded<norm>},
      {"check_group", guarded<check_group>},
      {"convert_blocks", guarded<convert>},
      {"move_matrices", guarded<move>},
      {"multiply_symmetric", guarded<multiply>},
      {"pin", guarded<pin_memory>},
      {"unpin", guarded<unpin_memory>},
      {"cpu_instruction_set", guarded<cpu_instruction_set>}};
  for (const auto& [known, function] : entry_points) {
    if (name == known) return reinterpret_cast<int64_t>(function);
  }
  return 0;
}

}  // namespace fused_optim::host
