// A matrix product that rounds as NVIDIA's tensor cores do. xtensor/_simulator/tensor_cores.py has the model.
#pragma once

#include <Python.h>

namespace xtensor {

PyObject* TensorCoreProduct(PyObject*, PyObject* arguments);

}  // namespace xtensor
