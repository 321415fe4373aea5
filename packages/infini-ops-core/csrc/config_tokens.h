// Turns a call's `config` into the number that stands for it in plan keys.

#ifndef INFINI_OPS_CONFIG_TOKENS_H_
#define INFINI_OPS_CONFIG_TOKENS_H_

#include <array>
#include <cstdint>

#include "python.h"

namespace infini_ops {

// Remembers the latest few, so that a warm call with a dict runs no Python.
class ConfigTokens {
 public:
  // `self` is the Python `Operator`, which words the error for a bad `config`.
  int64_t Of(py::handle self, py::handle config);

 private:
  struct Known {
    py::object config;  // A `Config`, or a private copy of a dict.
    int64_t token = 0;
  };

  py::object config_type_ =
      py::module_::import("infini.ops._config").attr("Config");
  std::array<Known, 4> known_;
  size_t next_ = 0;
};

}  // namespace infini_ops

#endif  // INFINI_OPS_CONFIG_TOKENS_H_
