#include "entry_points.h"

#include "backends.h"
#include "blocks.h"
#include "cpu/backend.h"
#include "matrices.h"
#include "norm.h"
#include "step.h"

namespace fused_optim::host {
namespace {

Object text(const std::string& value) { return Object::owned(Py_BuildValue("s", value.c_str())); }
Object truth(bool value) { return Object::borrowed(value ? &_Py_TrueStruct : &_Py_FalseStruct); }

// (facts) -> the declarations as JSON
Object start(const Object& arguments) {
  bind_to_torch(arguments[0]);
  return text(describe_rules());
}

// (request) -> whether it was stepped. A live request that is not ready as it stands is left to
// Python, which repairs it or comes back with columns for the error.
Object step(const Object& arguments) {
  Request request(arguments[0]);
  std::optional<Step> validated;
  try {
    if (!request.gather()) return truth(false);
    // The norm comes first, so that a GPU works on it while the states are validated.
    request.measure();
    validated.emplace(request);
  } catch (const Error&) {
    if (request.is_live()) return truth(false);
    throw;
  }
  if (request.rehearses) return truth(true);
  // After this only a rule with two passes runs Python code, and it holds Ctrl-C back meanwhile.
  request.commit();
  validated->run();
  return truth(true);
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
  GroupReader(*find_rule(arguments[0]), claims).read(arguments[1], {""});
  return Object::none();
}

// (rule, values, codes, scales, block_size, packs) -> None
Object convert(const Object& arguments) {
  convert_blocks(*find_rule(arguments[0]), arguments[1], arguments[2], arguments[3],
                 arguments[4].integer(), arguments[5].is_true());
  return Object::none();
}

// (directions, offsets, batch, sums, scaling, goes_in) -> None
Object move(const Object& arguments) {
  const Object scaling = arguments[4];
  move_matrices(arguments[0], arguments[1], arguments[2], arguments[3],
                {scaling[0].real(), scaling[1].real(), scaling[2].real(), scaling[3].real()},
                arguments[5].is_true());
  return Object::none();
}

// (left, right, out, is_transposed, terms) -> None
Object multiply(const Object& arguments) {
  multiply_symmetric(arguments[0], arguments[1], arguments[2], arguments[3].is_true(),
                     arguments[4]);
  return Object::none();
}

Device gpu_at(const Object& index) { return {kTorch.cuda, int32_t(index.integer())}; }

// (index of the GPU, address, bytes) -> None
Object pin_memory(const Object& arguments) {
  pin(gpu_at(arguments[0]), reinterpret_cast<void*>(arguments[1].integer()),
      arguments[2].integer());
  return Object::none();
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
  return text(cpu::instruction_set());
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
