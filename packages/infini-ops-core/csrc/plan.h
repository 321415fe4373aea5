// Everything a warm call needs once its arguments have matched.

#ifndef INFINI_OPS_PLAN_H_
#define INFINI_OPS_PLAN_H_

#include <memory>

#include "frame.h"
#include "library.h"
#include "pooled.h"
#include "python.h"

namespace infini_ops {

// A device's hooks; mirrors `infini.ops._registry.runtime.Placement`.
struct Placement {
  explicit Placement(py::handle source);

  // As `torch.empty` for sizes above 0, and cheaper.
  py::object Contiguous(const py::sequence& sizes, py::handle dtype) const;

  int32_t device_type, device_id;
  py::object index, current_stream, current_device, empty, stream_handle, use;
  py::object is_capturing;
};

class Plan {
 public:
  // `_native.pyi` names the fields.
  explicit Plan(const py::args& fields);

  // `model` for a call of other sizes, whose omitted outputs are allocated in
  // `arguments`.
  Plan(const Plan& model, py::handle runner, const py::tuple& arguments);

  // Whether torch itself runs the call, and so minds versions and lazy bits.
  bool runs_in_torch() const { return runs_in_torch_; }

  // Masks of parameters: the tensors that a call writes, and those it returns.
  uint32_t written() const { return written_; }
  uint32_t returned() const { return returned_; }

  // Finds the launch stream and, where the plan depends on torch's current
  // device and stream, makes them the call's for as long as it lives.
  class Scope {
   public:
    Scope(const Plan& plan, PyObject* requested_stream);
    ~Scope();
    void* stream() const { return stream_; }
    bool may_be_capturing() const { return may_be_capturing_; }

   private:
    void* stream_ = nullptr;
    bool may_be_capturing_ = true;
    py::object entered_;
  };

  // False once a global switch has left the value that the plan was built for.
  bool GuardsHold(const Scope& scope) const;

  void AllocateOutputs(Frame& frame) const;
  // With `adopts`, a result that the function returns may replace an output
  // that was omitted.
  void Run(Frame& frame, void* stream, bool adopts) const;

  // For the tuner: `count` runs that take the tuples in `operand_sets` in turn.
  // Each pays for allocating the omitted outputs, but writes to its tuple's.
  void Repeat(const py::list& operand_sets, int count) const;

 private:
  struct Output {
    int parameter;
    py::object shape, strides, dtype;
  };
  struct Guard {
    py::object probe, expected;
  };

  void SetRunner(py::handle runner);
  void RunFunction(Frame& frame, bool adopts) const;

  std::shared_ptr<Placement> placement_;
  int count_;
  uint32_t written_, returned_;
  py::object function_;  // With no `kernel_` either, there is nothing to do.
  std::shared_ptr<NativeKernel> kernel_;
  PooledVector<Output> outputs_;
  PooledVector<Guard> guards_;
  py::object workspace_shape_, workspace_strides_, workspace_dtype_;
  py::object trace_line_, label_, delivery_;
  mutable bool has_run_ = false;
  bool guards_read_stream_ = false, runs_in_torch_, releases_gil_;
  bool uses_current_stream_, uses_current_device_;
};

}  // namespace infini_ops

#endif  // INFINI_OPS_PLAN_H_
