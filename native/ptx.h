// Runs a CUDA kernel on the CPU. xtensor/_simulator decodes PTX into the few operations that this knows.
#pragma once

#include <Python.h>

namespace xtensor::ptx {

PyObject* Operations(PyObject*, PyObject*);
PyObject* Launch(PyObject*, PyObject* arguments);

}  // namespace xtensor::ptx
