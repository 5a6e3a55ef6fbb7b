// The Python module xtensor._pjrt._native, which hands everything here to Python.
#include <Python.h>

#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <exception>
#include <thread>

#include "dicts.h"
#include "dispatch.h"
#include "handler.h"
#include "ptx.h"

namespace {

PyObject* Handlers(PyObject*, PyObject*) {
  PyObject* handlers = PyDict_New();
  if (handlers == nullptr) return nullptr;
  for (const auto* handler = xtensor::Handler::first; handler != nullptr; handler = handler->next) {
    PyObject* capsule = PyCapsule_New(reinterpret_cast<void*>(handler->call), nullptr, nullptr);
    const bool added = capsule != nullptr && PyDict_SetItemString(handlers, handler->name, capsule) == 0;
    Py_XDECREF(capsule);
    if (!added) {
      Py_DECREF(handlers);
      return nullptr;
    }
  }
  return handlers;
}

// No atexit function of Python's can set the exit status. This one runs after all of them.
PyObject* FailAtExit(PyObject*, PyObject*) {
  Py_AtExit([] {
    std::fflush(nullptr);
    std::_Exit(1);
  });
  return Py_NewRef(Py_None);
}

// Python ends a daemon thread by unwinding it, which C++ inside jaxlib answers with an abort. Such a thread now waits.
PyObject* ParkEndedThreads(PyObject*, PyObject*) {
  static const auto exiting = std::this_thread::get_id();
  static const std::terminate_handler earlier = std::set_terminate([] {
    while (std::this_thread::get_id() != exiting) pause();
    earlier();
  });
  return Py_NewRef(Py_None);
}

template <typename Function>
PyCFunction AsMethod(Function function) {
  return reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function));
}

PyMethodDef methods[] = {
    {"handlers", Handlers, METH_NOARGS, "The FFI handlers, as capsules by custom call target."},
    {"fail_at_exit", FailAtExit, METH_NOARGS, "Makes the process end with status 1."},
    {"park_ended_threads", ParkEndedThreads, METH_NOARGS, "Keeps daemon threads from aborting the exit."},
    {"flatten_dict", xtensor::FlattenDict, METH_O, "The values sorted by key, and the keys in their own order."},
    {"unflatten_dict", AsMethod(xtensor::UnflattenDict), METH_FASTCALL, "The dict of (keys, values)."},
    {"bind_dispatch", AsMethod(xtensor::BindDispatch), METH_FASTCALL, "Takes five classes and `local`; gives Repeater."},
    {"shortcut_key", AsMethod(xtensor::ShortcutKey), METH_FASTCALL, "The key of (prefix, leaves), or None."},
    {"run_shortcut", AsMethod(xtensor::RunShortcut), METH_FASTCALL, "The result of (table, prefix, leaves), or None."},
    {"ptx_operations", xtensor::ptx::Operations, METH_NOARGS, "The names of the interpreter's operations, in order."},
    {"ptx_launch", xtensor::ptx::Launch, METH_VARARGS, "Runs a kernel. Gives None, or (problem, instruction, address)."},
    {nullptr, nullptr, 0, nullptr},
};

PyModuleDef module = {PyModuleDef_HEAD_INIT, "_native", nullptr, 0, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace

PyMODINIT_FUNC PyInit__native() { return PyModuleDef_Init(&module); }
