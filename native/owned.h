// A reference to a Python object, which is dropped with it.
#pragma once

#include <Python.h>

#include <memory>

namespace xtensor {

struct Release {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
using Owned = std::unique_ptr<PyObject, Release>;

}  // namespace xtensor
