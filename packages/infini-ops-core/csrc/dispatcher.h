// One operator call, from bound arguments to its result.

#ifndef INFINI_OPS_DISPATCHER_H_
#define INFINI_OPS_DISPATCHER_H_

#include <cstdint>
#include <string>
#include <vector>

#include "binder.h"
#include "config_tokens.h"
#include "frame.h"
#include "plan_cache.h"
#include "python.h"

namespace infini_ops {

// `self` is the Python `Operator` that owns this, and supplies the cold paths.
class Dispatcher {
 public:
  explicit Dispatcher(py::handle declaration);

  py::object Call(py::handle self, const Vectorcall& call);

  // For the kernels of `torch.ops.infini`: torch has dealt with modes,
  // gradients and subclasses by then.
  py::object CallBelowTorch(py::handle self, const py::tuple& arguments,
                            py::handle config);

  PlanCache& cache() { return cache_; }

 private:
  // These return a null object if the call is one for `torch.ops.infini`.
  py::object TryNatively(py::handle self, const Vectorcall& call);
  py::object Record(py::handle self, const Frame& frame,
                    const Controls& controls) const;
  template <bool kProfiled>
  py::object Dispatch(py::handle self, Frame& frame, const Controls& controls);

  // Replaces the tensors that autocast converts. False if the call must divert.
  bool Autocast(py::handle self, Frame& frame, const Controls& controls) const;

  std::shared_ptr<Plan> Build(py::handle self, const KeySource& key,
                              const Controls& controls);
  KeySource KeyOf(py::handle self, const Frame& frame,
                  const Controls& controls);
  void CheckOverlaps(py::handle self, Frame& frame, uint32_t written) const;
  void CheckOverlap(py::handle self, Frame& frame, int output, int other,
                    const InfiniOpsTensor& layout) const;
  void MarkWritten(const Frame& frame, uint32_t written) const;

  std::string name_;
  std::string range_name_;  // As its operator in `torch.ops`.
  int range_id_;
  bool has_gradients_;
  std::vector<std::string> parameter_names_;
  uint32_t keyed_values_ = 0;
  uint32_t in_place_inputs_ = 0;
  uint32_t paged_caches_ = 0;
  int autocast_output_ = -1;  // Autocast applies where this one is omitted.
  ConfigTokens config_tokens_;
  Binder binder_;
  PlanCache cache_;
};

}  // namespace infini_ops

#endif  // INFINI_OPS_DISPATCHER_H_
