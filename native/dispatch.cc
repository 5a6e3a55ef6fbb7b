// Repeats a call that Python has made before, at little more than the cost of PJRT's own execute.
// xtensor/_core/shortcuts.py writes the plans that this reads, and whatever is unusual goes back to Python.
#include "dispatch.h"

#include <structmember.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "guards.h"
#include "owned.h"
#include "signals.h"

namespace xtensor {
namespace {

Owned Shared(PyObject* object) { return Owned(Py_XNewRef(object)); }

// An attribute in `__slots__`, reached by its offset. Looking these up by name took a tenth of a call.
class Slot {
 public:
  bool Find(PyObject* owner, const char* name) {
    owner_ = reinterpret_cast<PyTypeObject*>(Py_NewRef(owner));
    auto* member = static_cast<PyMemberDef*>(PyType_GetSlot(owner_, Py_tp_members));
    for (; member != nullptr && member->name != nullptr; ++member) {
      if (std::strcmp(member->name, name) == 0) {
        offset_ = member->offset;
        return true;
      }
    }
    PyErr_Format(PyExc_AttributeError, "no slot is named %s", name);
    return false;
  }

  // Returns a borrowed reference, or null with no error set if `object` does not have this attribute.
  PyObject* Of(PyObject* object) const { return object && PyObject_TypeCheck(object, owner_) ? In(object) : nullptr; }

  void Set(PyObject* object, PyObject* value) const {
    const Owned old(In(object));
    In(object) = Py_NewRef(value);
  }

 private:
  PyObject*& In(PyObject* object) const {
    return *reinterpret_cast<PyObject**>(reinterpret_cast<char*>(object) + offset_);
  }

  PyTypeObject* owner_ = nullptr;
  Py_ssize_t offset_ = 0;
};

// A field of a NamedTuple, reached by its position.
class Field {
 public:
  bool Find(PyObject* owner, const char* name) {
    const Owned names(PyObject_GetAttrString(owner, "_fields"));
    if (!names) return false;
    for (position_ = 0; position_ < PyTuple_Size(names.get()); ++position_) {
      if (PyUnicode_CompareWithASCIIString(PyTuple_GetItem(names.get(), position_), name) == 0) return true;
    }
    PyErr_Format(PyExc_AttributeError, "no field is named %s", name);
    return false;
  }

  // Returns a borrowed reference.
  PyObject* Of(PyObject* tuple) const { return PyTuple_GetItem(tuple, position_); }

 private:
  Py_ssize_t position_ = 0;
};

PyTypeObject *tensor_class, *buffer_class, *scalar_source_class;
PyObject *thread_local_holder, *free_garbage, *state_name, *consume_name, *table_name, *general_name;

struct {
  Slot value, owner;       // of Tensor
  Slot spec, type;         // of Value
  Slot array, pending;     // of Buffer
  Slot passed, failure;    // of PendingChecks
  Slot context, settings;  // of ThreadState
} slots;

// The fields of Plan, Donation and ScalarSource, which shortcuts.py describes.
struct {
  Field guards, sources, donation, execute, handlers, has_checks, pending_of_results, result_specs, result_types,
      unflatten;
} plan_fields;

struct {
  Field positions, held_arrays, user_source, explain;
} donation_fields;

struct {
  Field position, upload;
} scalar_fields;

Py_ssize_t Length(PyObject* items) { return PyTuple_CheckExact(items) ? PyTuple_Size(items) : PyList_Size(items); }

PyObject* Item(PyObject* items, Py_ssize_t n) {
  return PyTuple_CheckExact(items) ? PyTuple_GetItem(items, n) : PyList_GetItem(items, n);
}

// The leaf at a position that is given as a Python int.
PyObject* LeafAt(PyObject* leaves, PyObject* position) { return Item(leaves, PyLong_AsSsize_t(position)); }

// Returns a tensor's spec or a scalar's class. Returns null, with no error set, for anything else.
Owned Describe(PyObject* leaf) {
  if (Py_TYPE(leaf) == tensor_class) return Shared(slots.spec.Of(slots.value.Of(leaf)));
  bool scalar = PyFloat_CheckExact(leaf) || PyBool_Check(leaf);
  if (PyLong_CheckExact(leaf)) {
    int overflow = 0;
    const long long number = PyLong_AsLongLongAndOverflow(leaf, &overflow);
    scalar = !overflow && INT32_MIN <= number && number <= INT32_MAX;  // larger ones depend on the promotion mode
  }
  return scalar ? Shared(reinterpret_cast<PyObject*>(Py_TYPE(leaf))) : nullptr;
}

// Returns the key of a call's plan, or null inside a transform and for a leaf that has no description.
Owned Key(PyObject* prefix, PyObject* leaves) {
  const Owned state(PyObject_GetAttr(thread_local_holder, state_name));
  if (slots.context.Of(state.get()) != Py_None) return nullptr;
  const Py_ssize_t count = Length(leaves);
  Owned settings = Shared(slots.settings.Of(state.get()));
  Owned key(settings && count >= 0 ? PyTuple_New(count + 2) : nullptr);
  if (!key) return nullptr;
  PyTuple_SetItem(key.get(), 0, Py_NewRef(prefix));
  PyTuple_SetItem(key.get(), 1, settings.release());
  for (Py_ssize_t n = 0; n < count; ++n) {
    Owned described = Describe(Item(leaves, n));
    if (!described) return nullptr;
    PyTuple_SetItem(key.get(), n + 2, described.release());
  }
  return key;
}

// What a call takes from its sources.
struct Arguments {
  Owned arrays;
  std::vector<Owned> inherited;  // the distinct pending checks that are not known to have passed
};

// Returns the array for one of a plan's sources, and adds the array's pending checks to `inherited`.
// Returns null, with no error set, if the general path must make the call, as for a value whose check has failed.
Owned Fetch(PyObject* source, PyObject* leaves, std::vector<Owned>& inherited) {
  if (Py_TYPE(source) == scalar_source_class) {
    PyObject* scalar = LeafAt(leaves, scalar_fields.position.Of(source));
    Owned uploaded(PyObject_CallFunctionObjArgs(scalar_fields.upload.Of(source), scalar, nullptr));
    return uploaded.get() == Py_None ? nullptr : std::move(uploaded);
  }
  PyObject* buffer = PyLong_CheckExact(source) ? slots.value.Of(LeafAt(leaves, source)) : source;
  PyObject* pending = slots.pending.Of(buffer);
  if (pending != Py_None && slots.passed.Of(pending) != Py_True) {
    if (slots.failure.Of(pending) != Py_None) return nullptr;
    const auto same = [pending](const Owned& other) { return other.get() == pending; };
    if (std::none_of(inherited.begin(), inherited.end(), same)) inherited.push_back(Shared(pending));
  }
  return Shared(slots.array.Of(buffer));
}

Owned MakeTensor(PyObject* spec, PyObject* type, PyObject* array, PyObject* pending) {
  Owned buffer(PyType_GenericAlloc(buffer_class, 0));
  Owned tensor(PyType_GenericAlloc(tensor_class, 0));
  if (!buffer || !tensor) return nullptr;
  slots.spec.Set(buffer.get(), spec);
  slots.type.Set(buffer.get(), type);
  slots.array.Set(buffer.get(), array);
  slots.pending.Set(buffer.get(), pending);
  slots.value.Set(tensor.get(), buffer.get());
  slots.owner.Set(tensor.get(), Py_None);
  return tensor;
}

// Returns `result`, or else None, which sends the call to the general path. An error that is set goes on up, since a
// signal's handler may have raised it.
PyObject* OrNone(Owned result) {
  if (result) return result.release();
  if (PyErr_Occurred()) return nullptr;
  return Py_NewRef(Py_None);  // Python 3.12's Py_RETURN_NONE takes no reference, and this build must run on 3.11 too
}

Arguments FetchAll(PyObject* sources, PyObject* leaves) {
  const Py_ssize_t taken = PyTuple_Size(sources);
  Arguments arguments{Owned(PyList_New(taken)), {}};
  for (Py_ssize_t n = 0; arguments.arrays && n < taken; ++n) {
    Owned array = Fetch(PyTuple_GetItem(sources, n), leaves, arguments.inherited);
    if (!array) return {};
    PyList_SetItem(arguments.arrays.get(), n, array.release());
  }
  return arguments;
}

// Each execution leaves garbage in jaxlib, which `free_garbage` in xtensor/_pjrt/buffers.py describes.
// glibc cannot reuse the small aligned blocks that each execution frees until it has merged them, which it does for a
// large request. Left to itself it first runs through all free memory, and then merges blocks that have left the cache.
void TidyMemoryNowAndThen() {
  static unsigned calls = 0;  // guarded by the GIL
  if (++calls % 16 == 0) {
    if (!Owned(PyObject_CallNoArgs(free_garbage))) PyErr_Clear();
    void* volatile large = std::malloc(2048);
    std::free(large);
  }
}

Owned Execute(PyObject* plan, PyObject* arrays) {
  TidyMemoryNowAndThen();
  const Owned running(PyObject_CallFunctionObjArgs(plan_fields.execute.Of(plan), arrays, nullptr));
  if (!running) return nullptr;
  return Owned(PyObject_CallMethodObjArgs(running.get(), consume_name, plan_fields.handlers.Of(plan), nullptr));
}

// Returns the results' pending checks. Takes the record of the program's own checks, if any, off the end of `results`.
Owned PendingOfResults(PyObject* plan, const std::vector<Owned>& inherited, PyObject* results) {
  const bool has_checks = plan_fields.has_checks.Of(plan) == Py_True;
  if (!has_checks && inherited.size() < 2) return Shared(inherited.empty() ? Py_None : inherited[0].get());
  const Py_ssize_t last = PyList_Size(results) - 1;
  const Owned record = Shared(has_checks ? PyList_GetItem(results, last) : Py_None);
  const Owned earlier(PyList_New(inherited.size()));
  if (!earlier) return nullptr;
  if (has_checks && PyList_SetSlice(results, last, last + 1, nullptr) < 0) return nullptr;
  for (size_t n = 0; n < inherited.size(); ++n) PyList_SetItem(earlier.get(), n, Py_NewRef(inherited[n].get()));
  PyObject* combine = plan_fields.pending_of_results.Of(plan);
  return Owned(PyObject_CallFunctionObjArgs(combine, earlier.get(), record.get(), nullptr));
}

// Turns the list of the executable's arrays into the call's result.
Owned Wrap(PyObject* plan, const Arguments& arguments, Owned results) {
  const Owned pending = PendingOfResults(plan, arguments.inherited, results.get());
  if (!pending) return nullptr;
  PyObject* specs = plan_fields.result_specs.Of(plan);
  PyObject* types = plan_fields.result_types.Of(plan);
  const Py_ssize_t count = PyList_Size(results.get());
  for (Py_ssize_t n = 0; n < count; ++n) {
    PyObject* array = PyList_GetItem(results.get(), n);
    Owned tensor = MakeTensor(PyTuple_GetItem(specs, n), PyTuple_GetItem(types, n), array, pending.get());
    if (!tensor) return nullptr;
    PyList_SetItem(results.get(), n, tensor.release());
  }
  PyObject* unflatten = plan_fields.unflatten.Of(plan);
  if (unflatten == Py_None) return Shared(PyList_GetItem(results.get(), 0));
  return Owned(PyObject_CallFunctionObjArgs(unflatten, results.get(), nullptr));
}

bool AllDistinct(PyObject* arrays) {
  std::vector<PyObject*> sorted(PyList_Size(arrays));
  for (size_t n = 0; n < sorted.size(); ++n) sorted[n] = PyList_GetItem(arrays, n);
  std::sort(sorted.begin(), sorted.end());
  return std::adjacent_find(sorted.begin(), sorted.end()) == sorted.end();
}

// Replaces the error that is set with the one that `donation` explains it by. Returns null.
PyObject* RaiseExplained(PyObject* donation, PyObject* leaves) {
  PyObject *type, *error, *traceback;
  PyErr_Fetch(&type, &error, &traceback);
  PyErr_NormalizeException(&type, &error, &traceback);
  const Owned fetched[] = {Owned(type), Owned(error), Owned(traceback)};
  return PyObject_CallFunctionObjArgs(donation_fields.explain.Of(donation), error, leaves, nullptr);
}

// Takes the three steps of a donation that xtensor/_core/program.py describes.
PyObject* RunDonating(PyObject* plan, PyObject* leaves, const Arguments& arguments) {
  PyObject* donation = plan_fields.donation.Of(plan);
  PyObject* arrays = arguments.arrays.get();

  // Only the general path copies an array that is still needed.
  const Owned held(PyObject_CallNoArgs(donation_fields.held_arrays.Of(donation)));
  if (!held || !AllDistinct(arrays)) return OrNone(nullptr);
  PyObject* positions = donation_fields.positions.Of(donation);
  std::vector<Owned> buffers;
  for (Py_ssize_t n = 0; n < PyTuple_Size(positions); ++n) {
    PyObject* buffer = slots.value.Of(LeafAt(leaves, PyTuple_GetItem(positions, n)));
    PyObject* array = slots.array.Of(buffer);
    const Owned id(array ? PyLong_FromVoidPtr(array) : nullptr);
    if (!id || PySet_Contains(held.get(), id.get())) return OrNone(nullptr);
    buffers.push_back(Shared(buffer));
  }

  // A run that fails may have consumed its arguments, so the general path must not try it again.
  const Owned line(PyObject_CallNoArgs(donation_fields.user_source.Of(donation)));
  if (!line || !HoldUntilAssigned()) return nullptr;
  Owned results = Execute(plan, arrays);
  if (!results) return RaiseExplained(donation, leaves);

  for (const Owned& buffer : buffers) slots.array.Set(buffer.get(), line.get());
  return Wrap(plan, arguments, std::move(results)).release();
}

PyObject* Run(PyObject* plan, PyObject* leaves) {
  if (GuardsHold(plan_fields.guards.Of(plan)) != 1) return OrNone(nullptr);
  const Arguments arguments = FetchAll(plan_fields.sources.Of(plan), leaves);
  if (!arguments.arrays) return OrNone(nullptr);
  if (plan_fields.donation.Of(plan) != Py_None) return RunDonating(plan, leaves, arguments);
  Owned results = Execute(plan, arguments.arrays.get());
  if (results) return Wrap(plan, arguments, std::move(results)).release();
  // The general path meets jaxlib's error again, and explains it.
  if (PyErr_ExceptionMatches(PyExc_Exception)) PyErr_Clear();
  return OrNone(nullptr);
}

PyObject* FindAndRun(PyObject* table, PyObject* prefix, PyObject* leaves) {
  const Owned key = Key(prefix, leaves);
  PyObject* plan = key ? PyDict_GetItemWithError(table, key.get()) : nullptr;
  // Executing lets other threads run, and one of them may drop the plan from its table.
  return plan ? Run(Shared(plan).get(), leaves) : OrNone(nullptr);
}

PyObject* CallRepeater(PyObject* self, PyObject* args, PyObject* kwargs) {
  const UserCall call;
  if (kwargs == nullptr || PyDict_Size(kwargs) == 0) {
    const Owned table(PyObject_GetAttr(self, table_name));
    Owned result(table ? FindAndRun(table.get(), Py_None, args) : nullptr);
    if (result.get() != Py_None) return result.release();
  }
  const Owned general(PyObject_GetAttr(self, general_name));
  return general ? PyObject_Call(general.get(), args, kwargs) : nullptr;
}

PyType_Slot repeater_slots[] = {{Py_tp_call, reinterpret_cast<void*>(CallRepeater)}, {0, nullptr}};
PyType_Spec repeater = {"xtensor._pjrt._native.Repeater", sizeof(PyObject), 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
                        repeater_slots};

bool HasArguments(Py_ssize_t count, Py_ssize_t wanted) {
  if (count != wanted) PyErr_SetString(PyExc_TypeError, "wrong number of arguments");
  return count == wanted;
}

bool FindSlots(PyObject* tensor, PyObject* value, PyObject* buffer, PyObject* pending, PyObject* state) {
  return slots.value.Find(tensor, "_value") &&
         slots.owner.Find(tensor, "_owner") &&
         slots.spec.Find(value, "spec") &&
         slots.type.Find(value, "type") &&
         slots.array.Find(buffer, "array") &&
         slots.pending.Find(buffer, "pending") &&
         slots.passed.Find(pending, "passed") &&
         slots.failure.Find(pending, "failure") &&
         slots.context.Find(state, "context") &&
         slots.settings.Find(state, "settings");
}

bool FindFields(PyObject* plan, PyObject* donation, PyObject* scalar_source) {
  return plan_fields.guards.Find(plan, "guards") &&
         plan_fields.sources.Find(plan, "sources") &&
         plan_fields.donation.Find(plan, "donation") &&
         plan_fields.execute.Find(plan, "execute") &&
         plan_fields.handlers.Find(plan, "handlers") &&
         plan_fields.has_checks.Find(plan, "has_checks") &&
         plan_fields.pending_of_results.Find(plan, "pending_of_results") &&
         plan_fields.result_specs.Find(plan, "result_specs") &&
         plan_fields.result_types.Find(plan, "result_types") &&
         plan_fields.unflatten.Find(plan, "unflatten") &&
         donation_fields.positions.Find(donation, "positions") &&
         donation_fields.held_arrays.Find(donation, "held_arrays") &&
         donation_fields.user_source.Find(donation, "user_source") &&
         donation_fields.explain.Find(donation, "explain") &&
         scalar_fields.position.Find(scalar_source, "position") &&
         scalar_fields.upload.Find(scalar_source, "upload");
}

}  // namespace

PyObject* BindDispatch(PyObject*, PyObject* const* args, Py_ssize_t count) {
  if (!HasArguments(count, 10)) return nullptr;
  PyObject* tensor = args[0];
  PyObject* value = args[1];
  PyObject* buffer = args[2];
  PyObject* pending = args[3];
  PyObject* state = args[4];
  PyObject* plan = args[5];
  PyObject* donation = args[6];
  PyObject* scalar_source = args[7];
  thread_local_holder = Py_NewRef(args[8]);
  free_garbage = Py_NewRef(args[9]);
  tensor_class = reinterpret_cast<PyTypeObject*>(Py_NewRef(tensor));
  buffer_class = reinterpret_cast<PyTypeObject*>(Py_NewRef(buffer));
  scalar_source_class = reinterpret_cast<PyTypeObject*>(Py_NewRef(scalar_source));
  state_name = PyUnicode_InternFromString("state");
  consume_name = PyUnicode_InternFromString("consume_with_handlers");
  table_name = PyUnicode_InternFromString("_shortcuts");
  general_name = PyUnicode_InternFromString("_call");
  if (!FindSlots(tensor, value, buffer, pending, state)) return nullptr;
  if (!FindFields(plan, donation, scalar_source)) return nullptr;
  return PyType_FromSpec(&repeater);
}

PyObject* ShortcutKey(PyObject*, PyObject* const* args, Py_ssize_t count) {
  return HasArguments(count, 2) ? OrNone(Key(args[0], args[1])) : nullptr;
}

PyObject* RunShortcut(PyObject*, PyObject* const* args, Py_ssize_t count) {
  return HasArguments(count, 3) ? FindAndRun(args[0], args[1], args[2]) : nullptr;
}

}  // namespace xtensor
