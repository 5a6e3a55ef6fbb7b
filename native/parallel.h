// Shares numbered tasks between the calling thread and the CPU client's pool.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <thread>
#include <vector>

#if defined(__linux__)
#include <sched.h>
#endif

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

#if defined(__linux__)
inline int CurrentCore() { return sched_getcpu(); }

// Linux often wakes a thread on the core of the thread that woke it, where the two take turns for milliseconds.
// The helper moves off, and is then free to run anywhere again.
inline void LeaveCore(int core) {
  cpu_set_t allowed;
  if (core < 0 || CurrentCore() != core || sched_getaffinity(0, sizeof allowed, &allowed) != 0) return;
  cpu_set_t others = allowed;
  CPU_CLR(core, &others);
  if (sched_setaffinity(0, sizeof others, &others) == 0) sched_setaffinity(0, sizeof allowed, &allowed);
}
#else
inline int CurrentCore() { return 0; }
inline void LeaveCore(int) {}
#endif

// Each thread starts on a range of its own, so that neighbouring tasks share a cache, and then takes what is left.
class Tasks {
 public:
  Tasks(int64_t count, int64_t threads, const std::function<void(int64_t)>& task)
      : count_(count), threads_(threads), task_(task), taken_(count) {}

  // A helper that starts late finds no task left, and does not touch `task_`.
  void Help() {
    if (done_.load() < count_) LeaveCore(callers_core_);
    Work(helpers_.fetch_add(1) + 1);
  }

  // The caller may itself be a pool thread, so it waits only for tasks that have begun, never for a helper to start.
  void Finish() {
    Work(0);
    while (done_.load() < count_) std::this_thread::yield();
  }

 private:
  void Work(int64_t thread) {
    for (int64_t step = 0; step < count_; ++step) {
      const int64_t n = (thread * count_ / threads_ + step) % count_;
      if (taken_[n].load() || taken_[n].exchange(true)) continue;
      task_(n);
      done_.fetch_add(1);
    }
  }

  const int64_t count_, threads_;
  const std::function<void(int64_t)>& task_;
  const int callers_core_ = CurrentCore();
  std::vector<std::atomic<bool>> taken_;
  std::atomic<int64_t> helpers_{0}, done_{0};
};

inline void ParallelFor(const XLA_FFI_CallFrame* frame, int64_t count, int64_t threads,
                        const std::function<void(int64_t)>& task) {
  using Shared = std::shared_ptr<Tasks>;
  threads = std::max<int64_t>(std::min(threads, count), 1);
  const Shared tasks = std::make_shared<Tasks>(count, threads, task);
  const auto help = [](void* data) { (*std::unique_ptr<Shared>(static_cast<Shared*>(data)))->Help(); };
  for (int64_t n = 1; n < threads; ++n) {
    auto* shared = new Shared(tasks);
    XLA_FFI_ThreadPool_Schedule_Args args{XLA_FFI_ThreadPool_Schedule_Args_STRUCT_SIZE, nullptr, frame->ctx, help, shared};
    if (!Succeeded(frame, frame->api->XLA_FFI_ThreadPool_Schedule(&args))) delete shared;
  }
  tasks->Finish();
}

}  // namespace xtensor
