// The driver is loaded at run time, so that the worker still starts on a machine without one.
#pragma once

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace parorch::cuda {

template <class Function>
Function* driver_function(const std::string& name) {
  void* address = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name.c_str());
  if (address == nullptr) throw std::runtime_error("the GPU driver is too old to have " + name);
  return reinterpret_cast<Function*>(address);
}

}  // namespace parorch::cuda
