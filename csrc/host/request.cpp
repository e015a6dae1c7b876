#include "request.h"

#include <algorithm>

#include "norm.h"

namespace fused_optim::host {
namespace {

struct Names {
  Name rule{"rule"}, groups{"groups"}, state{"state"}, columns{"columns"}, mask{"mask"};
  Name grad_scale{"grad_scale"}, found_inf{"found_inf"}, grad_norm{"grad_norm"};
  Name narrow_states{"narrow_states"}, name_tensor{"name_tensor"}, name_option{"name_option"};
  Name commit{"commit"}, params{"params"}, param{"param"}, grad{"grad"}, noise_id{"noise_id"};
  Name clone{"clone"}, entry{"entry"}, check{"check"}, to_dense{"to_dense"};
  Name spread_over_a_row{"spread_over_a_row"}, waves{"waves"}, new_sums{"new_sums"},
      add_up_sums{"add_up_sums"}, line_sums{"line_sums"}, add_up_line_sums{"add_up_line_sums"},
      joins_sums{"joins_sums"}, may_fit{"may_fit"}, rehearses{"rehearses"}, only{"only"},
      shardings{"shardings"};
};

const Names& names() {
  static const Names all;
  return all;
}

}  // namespace

Request::Request(const Object& request)
    : rule(*find_rule(request.attribute(names().rule).str())),
      claims(!request.attribute(names().columns)),
      unscales(request.attribute(names().grad_scale)),
      allows_narrow_states(request.attribute(names().narrow_states).is_true()),
      rehearses(request.attribute(names().rehearses).is_true()),
      may_fit(request.attribute(names().may_fit).is_true()),
      request_(request),
      columns_(request.attribute(names().columns)),
      state_(request.attribute(names().state)),
      masks_(request.attribute(names().mask)),
      entries_(columns_ ? columns_.find(names().entry) : Object()),
      tensor_namer_(request.attribute(names().name_tensor)),
      option_namer_(request.attribute(names().name_option)),
      shardings_(request.attribute(names().shardings)),
      has_counters_(!columns_ || entries_ || columns_.find(shared_keys().step)),
      joins_sums_(request.attribute(names().joins_sums).is_true()) {}

bool Request::gather() {
  const Names& name = names();
  if (is_live() && !state_.is_a(&PyDict_Type)) return false;
  const Object groups = request_.attribute(name.groups);
  const int64_t group_count = groups.size();
  groups_.reserve(group_count);
  GroupReader reader(rule, claims);
  // For each position. Each pass over them can prefetch what the one before has found.
  std::vector<Object> params, grads;
  std::vector<const Group*> group_at;
  for (int64_t number = 0; number < group_count; ++number) {
    const Object dict = groups[number];
    const Label blank{"", option_namer_.raw(), number};
    Group& group = groups_.emplace_back(reader.read(dict, blank));
    if (!has_counters()) group.read_step(dict, blank, claims);

    const Object members = dict.find(name.params);
    const int64_t count = members.size();
    if (is_live() && count > 0 && !is_plain_tensor(members[0])) return false;
    for (int64_t i = 0; i < count; ++i) {
      params.push_back(is_live() ? members[i] : cell(name.param, params.size()));
    }
    group_at.resize(params.size(), &group);
  }

  grads.reserve(params.size());
  for (size_t position = 0; position < params.size(); ++position) {
    prefetch_after(params, position);
    if (is_live() && !is_plain_tensor(params[position])) return false;
    grads.push_back(is_live() ? params[position].attribute(name.grad) : cell(name.grad, position));
    if (entries_ && grads.back() && !take_shards(params[position], grads.back())) return false;
  }

  const Object only = request_.attribute(name.only);
  std::vector<bool> is_due(params.size(), !only);
  for (int64_t i = 0, count = only ? only.size() : 0; i < count; ++i) {
    if (const uint64_t position = only[i].integer(); position < params.size())
      is_due[position] = true;
  }

  norm_ = request_.attribute(name.grad_norm);
  parameters.reserve(params.size());
  for (size_t position = 0; position < params.size(); ++position) {
    prefetch_after(grads, position);
    if (!is_due[position]) continue;
    const Group& group = *group_at[position];
    if (grads[position]) {
      add_parameter(position, group, std::move(params[position]), std::move(grads[position]));
    } else if (group.averages && has_average(position, params[position])) {
      Object shard = local_tensor(params[position]);
      if (entries_ && !is_plain_tensor(shard)) return false;
      parameters.push_back({int64_t(position), group, std::move(shard), nullptr, nullptr});
    }
  }

  const auto read_control = [&](const Name& key, Given& control) {
    const Object value = request_.attribute(key);
    // A DTensor may hold partial sums, which Python adds up.
    if (is_live() && is_tensor(value) && !is_plain_tensor(value)) return false;
    if (value) control = read_number(value, {key.text.c_str()}, nullptr, claims);
    return true;
  };
  return read_control(name.grad_scale, grad_scale) && read_control(name.found_inf, found_inf) &&
         read_control(name.grad_norm, grad_norm);
}

// False unless both are plain tensors, or DTensors with plain shards.
bool Request::take_shards(Object& param, Object& grad) {
  if (!is_plain_tensor(param)) dtensors_.push_back(param);
  param = local_tensor(param);
  grad = local_tensor(grad);
  return is_plain_tensor(param) && is_plain_tensor(grad);
}

void Request::add_parameter(int64_t position, const Group& group, Object param, Object grad) {
  const Label name = label("grad", position);
  TensorObject tensor = claims.expect(std::move(grad), name);
  const Object mask = rule.goes_by_rows() ? mask_of(position, group) : Object();
  const Label owner = label("param", position);
  if (is_sparse(tensor)) {
    group.expect_to_suit_sparse(name);
    if (mask.raw() != &_Py_TrueStruct) {
      const auto [rows, values] =
          row_gradients_.of_sparse(tensor.object(), mask, mask && measures(), name, owner);
      parameters.push_back({position, group, std::move(param), values, &rows_.emplace_back(rows)});
      return;
    }
    tensor = TensorObject(request_.call(names().to_dense, tensor.object()));
  }
  const Tensor* held = &claims.hold(std::move(tensor), name);
  // A copy holds the values, but unscaled ones could not be written back through it.
  if (held->lazy && !(unscales && held->data)) {
    held = &claims.hold(TensorObject(held->source.object().call(names().clone)), name);
  }
  const Rows* rows = nullptr;
  if (rule.goes_by_rows() || group.has_row_states) {
    const Object visible = rule.goes_by_rows() ? mask : Object::borrowed(&_Py_TrueStruct);
    rows = &rows_.emplace_back(row_gradients_.of_dense(*held, visible, owner));
  }
  parameters.push_back({position, group, std::move(param), held, rows});
}

bool Request::has_average(int64_t position, const Object& param) {
  if (!param) return false;
  if (!has_entries()) return bool(cell(rule.average().values, position));
  const Object entry = entries_ ? entries_[position] : state_.find(param.raw());
  return entry.is_a(&PyDict_Type) && entry.find(rule.average().values);
}

bool Request::measures() const {
  return !norm_ &&
         std::ranges::any_of(groups_, [](const Group& group) { return group.needs_norm(); });
}

void Request::measure() {
  if (!measures()) return;
  std::vector<const Tensor*> grads;
  Masks masks;
  grads.reserve(parameters.size());
  for (const Parameter& parameter : parameters) {
    if (!parameter.grad) continue;
    grads.push_back(parameter.grad);
    if (rule.goes_by_rows())
      masks.push_back(parameter.rows->is_sparse ? nullptr : parameter.rows->mask);
  }
  norm_ = measure_norm(grads, grad_scale, masks);
  grad_norm = read_number(norm_, {"grad_norm"}, nullptr, claims);
}

bool Request::visit(const Parameter& parameter) {
  if (parameter.position <= visited_) next_entry_ = 0;
  visited_ = parameter.position;
  asked_keys_.clear();
  if (!has_entries()) return true;
  entry_ = entries_ ? entries_[visited_] : find_entry(parameter.param);
  return entry_.is_a(&PyDict_Type);
}

Object Request::find_entry(const Object& param) {
  // A tensor's hash is a Python call, and the state is usually in the parameters' order.
  PyObject *key = nullptr, *entry = nullptr;
  ptrdiff_t after = next_entry_;
  for (int tries = 0; tries < 2 && PyDict_Next(state_.raw(), &after, &key, &entry); ++tries) {
    if (key != param.raw()) continue;
    next_entry_ = after;
    return Object::borrowed(entry);
  }
  return state_.find(param.raw());
}

Object Request::state(const Name& key) {
  asked_keys_.push_back(&key);
  return peek(key);
}

Object Request::peek(const Name& key) const {
  if (is_live()) return entry_.find(key);
  return entries_ ? local_tensor(entry_.find(key)) : cell(key, visited_);
}

void Request::check_in_python() const {
  if (entries_) request_.call(names().check);
}

Object Request::mask_of(int64_t position, const Group& group) const {
  if (columns_ && columns_.find(names().mask)) return cell(names().mask, position);
  return !masks_ || is_tensor(masks_) ? masks_ : masks_[&group - groups_.data()];
}

const Tensor& Request::spread_over_a_row(const Object& lr_scale, const Parameter& parameter) {
  const Object name = Object::of("s", label("lr_scale", parameter.position).text().c_str());
  const Object row = request_.call(names().spread_over_a_row, lr_scale, parameter.param, name);
  return claims.claim(row, label("lr_scale", parameter.position), false);
}

uint64_t Request::noise_id() const {
  const Object id = is_live() ? Object() : cell(names().noise_id, visited_);
  return id ? id.integer() : visited_;
}

Object Request::cell(const Name& key, int64_t position) const {
  const Object column = columns_.find(key);
  return column ? column[position] : Object();
}

double* Request::sums_of(const Parameter& parameter, Device device) {
  auto own = std::ranges::find(sums_, device, &Tensor::device);
  if (own == sums_.end()) {
    const Object made = request_.call(names().new_sums, parameter.param,
                                      Object::of("L", (long long)parameter.position));
    own = sums_.insert(own, &claims.hold(claims.expect(made, {"sums"}), {"sums"}));
  }
  constexpr int64_t kWords = kMostSums + 1 + kMostScalars;
  const int64_t first = parameter.position * kWords;
  (*own)->expect_room(kTorch.float64, device, kWords, first);
  return reinterpret_cast<double*>((*own)->data) + first;
}

// Python that runs here could be interrupted, so it runs only where it holds Ctrl-C back.
void Request::add_up_sums() const {
  if (joins_sums_) request_.call(names().add_up_sums);
}

Object Request::sharding_of(const Parameter& parameter) const {
  return shardings_ ? shardings_[parameter.position] : Object();
}

void* Request::line_sums_of(const Parameter& parameter, int moment, Device device, int32_t dtype,
                            int64_t count) {
  const Object room = request_.call(
      names().line_sums, Object::of("L", (long long)parameter.position), Object::of("i", moment));
  const Tensor& sums = claims.hold(claims.expect(room[0], {"sums"}), {"sums"});
  sums.expect_room(dtype, device, count, room[1].integer());
  return sums.data + room[1].integer() * sums.item_bytes;
}

void Request::add_up_line_sums(int moment) const {
  if (joins_sums_) request_.call(names().add_up_line_sums, Object::of("i", moment));
}

Object Request::waves(const Object& positions, const Object& copied) const {
  return request_.call(names().waves, positions, copied);
}

void Request::commit() const {
  const size_t stepped = std::ranges::count_if(parameters, &Parameter::grad);
  const Object params = Object::owned(PyTuple_New(stepped + dtensors_.size()));
  ptrdiff_t size = 0;
  const auto append = [&](Object param) { PyTuple_SetItem(params.raw(), size++, param.release()); };
  for (const Parameter& parameter : parameters) {
    if (parameter.grad) append(parameter.param);
  }
  for (const Object& dtensor : dtensors_) append(dtensor);
  request_.call(names().commit, params, norm_);
}

}  // namespace fused_optim::host
