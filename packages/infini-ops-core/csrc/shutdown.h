// Keeps daemon threads out of native frames while the interpreter shuts down.
//
// CPython ends such a thread when it next takes the GIL, by unwinding its
// stack. Through C++ frames, ours or torch's, that aborts the process. So after
// the last `atexit` handler, calls in flight may finish, and their threads then
// sleep.

#ifndef INFINI_OPS_SHUTDOWN_H_
#define INFINI_OPS_SHUTDOWN_H_

#include "python.h"

namespace infini_ops {

void InstallShutdownGate();

// Brackets every call from Python. Needs the GIL.
class CallInFlight {
 public:
  CallInFlight();
  ~CallInFlight();
  CallInFlight(const CallInFlight&) = delete;
};

// `PyEval_RestoreThread`, unless shutdown has stopped waiting for this call.
void RetakeGil(PyThreadState* thread);

}  // namespace infini_ops

#endif  // INFINI_OPS_SHUTDOWN_H_
