// Which expert each route goes to, and the sum of their results.

#ifndef INFINI_OPS_NVIDIA_ROUTES_CUH_
#define INFINI_OPS_NVIDIA_ROUTES_CUH_

#include "driver.h"
#include "indices.h"

namespace infini_ops {

struct Routes {
  // `[tokens, k]`. With `are_ends`, where each expert's routes end. With no
  // data, every route has an expert.
  Indices ids, map;
  int64_t choice_step, map_size;
  int count, k, experts;
  bool are_ends;

  static Routes Of(int64_t tokens, int64_t k, int64_t experts,
                   const InfiniOpsValue& ids, const InfiniOpsValue& map) {
    if (std::max(tokens * k, k) > 1 << 30) Decline("takes up to 2^30 routes");
    const bool is_listed = IsTensor(ids) && ids.as.tensor->ndim == 2;
    return {Indices::Of(ids),
            Indices::Of(map),
            is_listed ? View::Of(ids).step(1) : 0,
            IsTensor(map) ? map.as.tensor->shape[0] : -1,
            int(tokens * k),
            int(std::max<int64_t>(k, 1)),
            int(std::min<int64_t>(experts, INT32_MAX)),
            IsTensor(ids) && !is_listed};
  }

  // `experts` if it has none.
  __device__ int ExpertOf(int token, int choice) const {
    if (ids.data == nullptr) return 0;
    if (are_ends) {
      int least = 0;
      for (int most = experts; least < most;) {
        const int middle = (least + most) / 2;
        if (ids[middle] <= token) {
          least = middle + 1;
        } else {
          most = middle;
        }
      }
      return least;
    }
    int64_t id = ids.AtOffset(token * ids.step + choice * choice_step);
    if (map_size >= 0) id = uint64_t(id) < uint64_t(map_size) ? map[id] : -1;
    return uint64_t(id) < uint64_t(experts) ? id : experts;
  }

  __device__ int ExpertOf(int route) const {
    return ExpertOf(route / k, route % k);
  }
};

// Steps are in bytes.
struct RouteSumArguments {
  Routes routes;
  const char *input, *weights;  // `weights` are fp32, or null.
  char* out;
  int64_t input_steps[3], weight_steps[2], out_steps[2];
  int choices, width;
  const char* residual;  // Or null.
  int64_t residual_steps[2];
  bool ends_a_product;
};

class RouteSum {
 public:
  RouteSum() = default;
  // The input is of `type` too, unless it `is_wide`: then it is fp32.
  RouteSum(int64_t tokens, int64_t width, FloatType type, bool is_wide);

  void operator()(RouteSumArguments arguments, void* stream) const {
    launcher_(&arguments, stream);
  }

 private:
  Launcher launcher_;
};

}  // namespace infini_ops

#endif  // INFINI_OPS_NVIDIA_ROUTES_CUH_
