// What a launch may ask for beside its grid. A platform ignores what it lacks.

#ifndef INFINI_OPS_PORTABLE_LAUNCH_OPTIONS_H_
#define INFINI_OPS_PORTABLE_LAUNCH_OPTIONS_H_

namespace infini_ops {

struct LaunchOptions {
  int shared_bytes = 0;
  int cluster_blocks = 1;
  // From Hopper on, it may start once the stream's previous kernel has called
  // `LetNextKernelStart`. So it must call `WaitForPreviousKernel` before it
  // touches memory.
  bool starts_early = false;
};

inline constexpr LaunchOptions kStartsEarly{0, 1, true};

}  // namespace infini_ops

#endif  // INFINI_OPS_PORTABLE_LAUNCH_OPTIONS_H_
