// The quick way from a call of an ATen operator to what runs it: torch's own
// binding, or the operator of an overload that a backend implements.
//
// As with the binder, Python chooses once for each form of call. Whatever has
// no route is left to Python.
#ifndef INFINI_OPS_ROUTER_H_
#define INFINI_OPS_ROUTER_H_

#include <memory>
#include <vector>

#include "binder.h"
#include "plan_cache.h"
#include "python.h"

namespace infini_ops {

class Router {
 public:
  explicit Router(py::handle) {}

  // Without `probes`, a route with outputs is taken for any device, until
  // those have been read.
  py::object Call(py::handle self, const Vectorcall& call, bool probes = false);
  PlanCache& cache() { return approved_; }

 private:
  struct Route;
  std::shared_ptr<Route> Find(py::handle self, const Vectorcall& call,
                              bool probes);

  std::vector<std::shared_ptr<Route>> routes_;
  // The calls whose outputs torch may write directly. Clearing it drops the
  // routes too.
  PlanCache approved_;
  uint64_t generation_ = 0;
  int64_t last_id_ = 0;
};

}  // namespace infini_ops

#endif  // INFINI_OPS_ROUTER_H_
