#include "shutdown.h"

#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <thread>

namespace infini_ops {
namespace {

constexpr auto kPatience = std::chrono::seconds(5);

// The GIL guards these.
bool exiting = false;
bool closed = false;
int calls_in_flight = 0;

std::atomic<bool> abandoned = false;
thread_local int depth = 0;
thread_local bool is_closer = false;

[[noreturn]] void SleepForever() {
  for (;;) pause();
}

void ParkIfClosed() {
  if (!closed || is_closer || depth > 0) return;
  PyEval_SaveThread();
  SleepForever();
}

void Close() {
  closed = is_closer = true;
  const auto deadline = std::chrono::steady_clock::now() + kPatience;
  while (calls_in_flight > depth &&
         std::chrono::steady_clock::now() < deadline) {
    const py::gil_scoped_release released;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  abandoned = true;
}

}  // namespace

// `atexit` drops its handlers' arguments once all handlers have run, so other
// handlers can still use and join worker threads. It also drops them when
// cleared in a forked worker, but then this handler has not run.
void InstallShutdownGate() {
  const py::capsule on_drop(+[] {
    if (exiting) Close();
  });
  py::module_::import("atexit").attr("register")(
      py::cpp_function([](py::handle) { exiting = true; }), on_drop);
  pthread_atfork(nullptr, nullptr, [] { calls_in_flight = depth; });
}

CallInFlight::CallInFlight() {
  ParkIfClosed();
  ++calls_in_flight;
  ++depth;
}

CallInFlight::~CallInFlight() {
  --calls_in_flight;
  --depth;
  ParkIfClosed();
}

void RetakeGil(PyThreadState* thread) {
  if (abandoned && !is_closer) SleepForever();
  PyEval_RestoreThread(thread);
}

}  // namespace infini_ops
