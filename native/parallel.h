// Shares numbered tasks between the calling thread and the CPU client's pool.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <thread>

#include "xla/ffi/api/c_api.h"

namespace xtensor {

// Whether `error` is none. Without a pool the caller does all the work, so the error itself is of no use.
inline bool Succeeded(const XLA_FFI_CallFrame* frame, XLA_FFI_Error* error) {
  if (error == nullptr) return true;
  XLA_FFI_Error_Destroy_Args args{XLA_FFI_Error_Destroy_Args_STRUCT_SIZE, nullptr, error};
  frame->api->XLA_FFI_Error_Destroy(&args);
  return false;
}

inline int64_t PoolThreads(const XLA_FFI_CallFrame* frame) {
  int64_t threads = 0;
  XLA_FFI_ThreadPool_NumThreads_Args args{XLA_FFI_ThreadPool_NumThreads_Args_STRUCT_SIZE, nullptr, frame->ctx, &threads};
  return Succeeded(frame, frame->api->XLA_FFI_ThreadPool_NumThreads(&args)) ? threads : 1;
}

// The caller may itself be a pool thread, so it waits only for tasks that have begun, never for a helper to start.
// A helper that starts late finds no task left, and does not touch `task`.
inline void ParallelFor(const XLA_FFI_CallFrame* frame, int64_t count, int64_t threads,
                        const std::function<void(int64_t)>& task) {
  struct Tasks {
    const std::function<void(int64_t)>* task;
    int64_t count;
    std::atomic<int64_t> next{0}, done{0};

    void Work() {
      for (int64_t n; (n = next.fetch_add(1)) < count; done.fetch_add(1)) (*task)(n);
    }
  };
  using Shared = std::shared_ptr<Tasks>;
  const Shared tasks(new Tasks{&task, count});
  const auto help = [](void* data) { (*std::unique_ptr<Shared>(static_cast<Shared*>(data)))->Work(); };
  for (int64_t n = 1; n < threads && n < count; ++n) {
    auto* shared = new Shared(tasks);
    XLA_FFI_ThreadPool_Schedule_Args args{XLA_FFI_ThreadPool_Schedule_Args_STRUCT_SIZE, nullptr, frame->ctx, help, shared};
    if (!Succeeded(frame, frame->api->XLA_FFI_ThreadPool_Schedule(&args))) delete shared;
  }
  tasks->Work();
  while (tasks->done.load() < count) std::this_thread::yield();
}

}  // namespace xtensor
