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

enum PlanField {
  kExecute, kHandlers, kSources, kResultSpecs, kResultTypes, kUnflatten, kDonation, kChecks, kDoubt, kGuards
};
enum DonationField { kDonatedLeaves, kHeldArrays, kUserSource, kExplain };

Owned Shared(PyObject* object) { return Owned(Py_XNewRef(object)); }

// An attribute in `__slots__`, reached by its offset. Looking these up by name took a tenth of a call.
class Slot {
 public:
  bool Find(PyObject* owner, const char* name) {
    owner_ = reinterpret_cast<PyTypeObject*>(Py_NewRef(owner));
    auto* member = static_cast<PyMemberDef*>(PyType_GetSlot(owner_, Py_tp_members));
    for (; member != nullptr && member->name != nullptr; ++member) {
      if (std::strcmp(member->name, name) == 0) return offset_ = member->offset, true;
    }
    PyErr_Format(PyExc_AttributeError, "no slot is named %s", name);
    return false;
  }

  // Borrowed. Null, with no error set, unless `object` has this attribute.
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

PyTypeObject *tensor_class, *buffer_class;
PyObject *thread_local_holder, *free_garbage, *state_name, *consume_name, *table_name, *general_name;
struct {
  Slot value, owner, spec, type, array, pending, passed, failure, context, settings;
} slots;

Py_ssize_t Length(PyObject* items) { return PyTuple_CheckExact(items) ? PyTuple_Size(items) : PyList_Size(items); }

PyObject* Item(PyObject* items, Py_ssize_t n) {
  return PyTuple_CheckExact(items) ? PyTuple_GetItem(items, n) : PyList_GetItem(items, n);
}

// A tensor's spec, or a scalar's class. Null, with no error set, for anything else.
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
  std::vector<Owned> inherited;  // distinct, and not known to have passed
};

// A source is a tensor's position, a scalar's position with the function that uploads it, or a buffer.
// Null, with no error set, if the general path must make the call, as for a value whose check has failed.
Owned Fetch(PyObject* source, PyObject* leaves, std::vector<Owned>& inherited) {
  if (PyTuple_CheckExact(source)) {
    PyObject* scalar = Item(leaves, PyLong_AsSsize_t(PyTuple_GetItem(source, 0)));
    Owned uploaded(PyObject_CallFunctionObjArgs(PyTuple_GetItem(source, 1), scalar, nullptr));
    return uploaded.get() == Py_None ? nullptr : std::move(uploaded);
  }
  PyObject* buffer = PyLong_CheckExact(source) ? slots.value.Of(Item(leaves, PyLong_AsSsize_t(source))) : source;
  PyObject* pending = slots.pending.Of(buffer);
  if (pending != Py_None && slots.passed.Of(pending) != Py_True) {
    if (slots.failure.Of(pending) != Py_None) return nullptr;
    const auto same = [pending](const Owned& other) { return other.get() == pending; };
    if (std::none_of(inherited.begin(), inherited.end(), same)) inherited.push_back(Shared(pending));
  }
  return Shared(slots.array.Of(buffer));
}

Owned MakeTensor(PyObject* spec, PyObject* type, PyObject* array, PyObject* pending) {
  Owned buffer(PyType_GenericAlloc(buffer_class, 0)), tensor(PyType_GenericAlloc(tensor_class, 0));
  if (!buffer || !tensor) return nullptr;
  slots.spec.Set(buffer.get(), spec);
  slots.type.Set(buffer.get(), type);
  slots.array.Set(buffer.get(), array);
  slots.pending.Set(buffer.get(), pending);
  slots.value.Set(tensor.get(), buffer.get());
  slots.owner.Set(tensor.get(), Py_None);
  return tensor;
}

// None sends the call to the general path. An error goes on up, since it may be that of a signal's handler.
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
  const Owned running(PyObject_CallFunctionObjArgs(PyTuple_GetItem(plan, kExecute), arrays, nullptr));
  if (!running) return nullptr;
  return Owned(PyObject_CallMethodObjArgs(running.get(), consume_name, PyTuple_GetItem(plan, kHandlers), nullptr));
}

// Takes the record of the program's checks, if it has any, off the end of `results`.
Owned PendingOfResults(PyObject* plan, const std::vector<Owned>& inherited, PyObject* results) {
  const bool checks = PyTuple_GetItem(plan, kChecks) == Py_True;
  if (!checks && inherited.size() < 2) return Shared(inherited.empty() ? Py_None : inherited[0].get());
  const Py_ssize_t last = PyList_Size(results) - 1;
  const Owned record = Shared(checks ? PyList_GetItem(results, last) : Py_None), earlier(PyList_New(inherited.size()));
  if (!earlier || (checks && PyList_SetSlice(results, last, last + 1, nullptr) < 0)) return nullptr;
  for (size_t n = 0; n < inherited.size(); ++n) PyList_SetItem(earlier.get(), n, Py_NewRef(inherited[n].get()));
  return Owned(PyObject_CallFunctionObjArgs(PyTuple_GetItem(plan, kDoubt), earlier.get(), record.get(), nullptr));
}

Owned Wrap(PyObject* plan, const Arguments& arguments, Owned results) {
  const auto field = [plan](PlanField n) { return PyTuple_GetItem(plan, n); };
  const Owned pending = results ? PendingOfResults(plan, arguments.inherited, results.get()) : nullptr;
  if (!pending) return nullptr;
  for (Py_ssize_t n = 0, given = PyList_Size(results.get()); n < given; ++n) {
    Owned tensor = MakeTensor(PyTuple_GetItem(field(kResultSpecs), n), PyTuple_GetItem(field(kResultTypes), n),
                              PyList_GetItem(results.get(), n), pending.get());
    if (!tensor) return nullptr;
    PyList_SetItem(results.get(), n, tensor.release());
  }
  if (field(kUnflatten) == Py_None) return Shared(PyList_GetItem(results.get(), 0));
  return Owned(PyObject_CallFunctionObjArgs(field(kUnflatten), results.get(), nullptr));
}

bool AllDistinct(PyObject* arrays) {
  std::vector<PyObject*> sorted(PyList_Size(arrays));
  for (size_t n = 0; n < sorted.size(); ++n) sorted[n] = PyList_GetItem(arrays, n);
  std::sort(sorted.begin(), sorted.end());
  return std::adjacent_find(sorted.begin(), sorted.end()) == sorted.end();
}

// Leaves it to the general path to copy a buffer that is still needed. Once tried, the call is not made again.
PyObject* RunDonating(PyObject* plan, PyObject* leaves, const Arguments& arguments) {
  PyObject* arrays = arguments.arrays.get();
  const auto field = [plan](DonationField n) { return PyTuple_GetItem(PyTuple_GetItem(plan, kDonation), n); };
  const Owned held(PyObject_CallNoArgs(field(kHeldArrays)));
  if (!held || !AllDistinct(arrays)) return OrNone(nullptr);
  std::vector<Owned> buffers;
  for (Py_ssize_t n = 0; n < PyTuple_Size(field(kDonatedLeaves)); ++n) {
    PyObject* buffer = slots.value.Of(Item(leaves, PyLong_AsSsize_t(PyTuple_GetItem(field(kDonatedLeaves), n))));
    PyObject* array = slots.array.Of(buffer);
    const Owned id(array ? PyLong_FromVoidPtr(array) : nullptr);
    if (!id || PySet_Contains(held.get(), id.get())) return OrNone(nullptr);
    buffers.push_back(Shared(buffer));
  }
  const Owned line(PyObject_CallNoArgs(field(kUserSource)));
  if (!line || !HoldUntilAssigned()) return nullptr;
  Owned results = Execute(plan, arrays);
  if (!results) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    const Owned fetched[] = {Owned(type), Owned(error), Owned(traceback)};
    return PyObject_CallFunctionObjArgs(field(kExplain), error, leaves, nullptr);
  }
  for (const Owned& buffer : buffers) slots.array.Set(buffer.get(), line.get());
  return Wrap(plan, arguments, std::move(results)).release();
}

PyObject* Run(PyObject* plan, PyObject* leaves) {
  if (GuardsHold(PyTuple_GetItem(plan, kGuards)) != 1) return OrNone(nullptr);
  const Arguments arguments = FetchAll(PyTuple_GetItem(plan, kSources), leaves);
  if (!arguments.arrays) return OrNone(nullptr);
  if (PyTuple_GetItem(plan, kDonation) != Py_None) return RunDonating(plan, leaves, arguments);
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

}  // namespace

PyObject* BindDispatch(PyObject*, PyObject* const* args, Py_ssize_t count) {
  if (!HasArguments(count, 7)) return nullptr;
  PyObject *tensor = args[0], *value = args[1], *buffer = args[2], *pending = args[3], *state = args[4];
  tensor_class = reinterpret_cast<PyTypeObject*>(Py_NewRef(tensor));
  buffer_class = reinterpret_cast<PyTypeObject*>(Py_NewRef(buffer));
  thread_local_holder = Py_NewRef(args[5]);
  free_garbage = Py_NewRef(args[6]);
  state_name = PyUnicode_InternFromString("state");
  consume_name = PyUnicode_InternFromString("consume_with_handlers");
  table_name = PyUnicode_InternFromString("_shortcuts");
  general_name = PyUnicode_InternFromString("_call");
  const bool found = slots.value.Find(tensor, "_value") && slots.owner.Find(tensor, "_owner") &&
                     slots.spec.Find(value, "spec") && slots.type.Find(value, "type") &&
                     slots.array.Find(buffer, "array") && slots.pending.Find(buffer, "pending") &&
                     slots.passed.Find(pending, "passed") && slots.failure.Find(pending, "failure") &&
                     slots.context.Find(state, "context") && slots.settings.Find(state, "settings");
  return found ? PyType_FromSpec(&repeater) : nullptr;
}

PyObject* ShortcutKey(PyObject*, PyObject* const* args, Py_ssize_t count) {
  return HasArguments(count, 2) ? OrNone(Key(args[0], args[1])) : nullptr;
}

PyObject* RunShortcut(PyObject*, PyObject* const* args, Py_ssize_t count) {
  return HasArguments(count, 3) ? FindAndRun(args[0], args[1], args[2]) : nullptr;
}

}  // namespace xtensor
