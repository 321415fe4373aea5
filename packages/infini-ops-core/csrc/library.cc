#include "library.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <memory>
#include <stdexcept>

#include "shutdown.h"

namespace infini_ops {
namespace {

// One crossing of the C boundary, with room for its message.
class Crossing {
 public:
  Crossing(const CallContext& context, const Frame& frame)
      : call{sizeof(InfiniOpsCall),
             INFINI_OPS_ABI_VERSION,
             frame.values,
             context.count,
             context.device_id,
             context.flags,
             nullptr,
             nullptr,
             message_},
        context_(context) {
    message_[0] = '\0';
    if ((context.pairs | context.integer_lists) != 0) GiveLists(frame);
  }

  py::str Message() const {
    return Checked(PyUnicode_DecodeUTF8(
        message_, strnlen(message_, sizeof(message_)), "replace"));
  }

  void Check(int32_t status) const {
    if (status == INFINI_OPS_OK) return;
    Raise(status == INFINI_OPS_BAD_VALUE   ? "ArgumentValueError"
          : status == INFINI_OPS_BAD_INDEX ? "ArgumentIndexError"
                                           : "ExecutionError",
          context_.operator_name, Message());
  }

  InfiniOpsCall call;

 private:
  // A frame cannot tell a pair from a list, or what an empty list is of.
  [[gnu::noinline]] void GiveLists(const Frame& frame) {
    std::copy_n(frame.values, context_.count, values_);
    call.values = values_;
    for (int i = 0; i < context_.count; ++i) {
      InfiniOpsValue& value = values_[i];
      if (frame.kinds[i] == Kind::kNone) continue;
      if (context_.integer_lists >> i & 1) {
        value.kind = INFINI_OPS_VALUE_INTEGER_LIST;
        value.count = frame.kinds[i] == Kind::kIntegers ? frame.spans[i] : 0;
      } else if (context_.pairs >> i & 1) {
        value.kind = INFINI_OPS_VALUE_PAIR;
        for (int k = 0; k < 2; ++k) {
          value.as.pair[k] = std::clamp<int64_t>(frame.values[i].as.integers[k],
                                                 INT32_MIN, INT32_MAX);
        }
      }
    }
  }

  const CallContext& context_;
  InfiniOpsValue values_[kMaxParameters];
  char message_[INFINI_OPS_MESSAGE_BYTES];
};

}  // namespace

CallContext ContextOf(py::handle call, const Frame& frame) {
  static PyObject *device = Intern("device"), *index = Intern("index"),
                  *allow_tf32 = Intern("allow_tf32"),
                  *deterministic = Intern("deterministic"),
                  *name = Intern("operator"),
                  *declaration = Intern("declaration"),
                  *masks = Intern("masks");
  const py::tuple kinds = Attribute(Attribute(call, declaration), masks);
  const py::object id = Attribute(Attribute(call, device), index);
  uint32_t flags = 0;
  if (IsTrue(Attribute(call, allow_tf32))) flags |= INFINI_OPS_ALLOW_TF32;
  if (IsTrue(Attribute(call, deterministic))) flags |= INFINI_OPS_DETERMINISTIC;
  return {Attribute(call, name).cast<std::string>(),
          frame.count,
          id.is_none() ? 0 : id.cast<int32_t>(),
          flags,
          kinds[0].cast<uint32_t>(),
          kinds[1].cast<uint32_t>()};
}

const char* WhyNotExpressible(const Frame& frame) {
  if (std::any_of(frame.kinds, frame.kinds + frame.count,
                  [](Kind kind) { return kind >= Kind::kHugeInteger; })) {
    return "a compiled kernel takes no dtype, complex number or integer past "
           "64 bits";
  }
  if (frame.AnyTensor([](int, PyObject*, const InfiniOpsTensor& layout) {
        return LacksMemory(layout);
      })) {
    return "a tensor does not expose its memory";
  }
  return nullptr;
}

NativeKernel::~NativeKernel() {
  if (kernel_.release != nullptr) kernel_.release(kernel_.state);
}

void NativeKernel::Run(const Frame& frame, void* stream, void* workspace,
                       bool release_gil) const {
  Crossing crossing(context_, frame);
  crossing.call.stream = stream;
  crossing.call.workspace = workspace;
  PyThreadState* thread = release_gil ? PyEval_SaveThread() : nullptr;
  const int32_t status = kernel_.run(kernel_.state, &crossing.call);
  if (release_gil) RetakeGil(thread);
  crossing.Check(status);
}

Library::Library(const std::string& path) {
  void* handle = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) throw std::runtime_error(dlerror());
  const auto entry = reinterpret_cast<decltype(&infini_ops_library)>(
      dlsym(handle, "infini_ops_library"));
  const InfiniOpsLibrary* table = entry ? entry() : nullptr;
  if (table == nullptr) {
    throw std::runtime_error(path + " does not export `infini_ops_library`");
  }
  if (table->version != INFINI_OPS_ABI_VERSION) {
    throw std::runtime_error(path + " was built for ABI version " +
                             std::to_string(table->version) +
                             ", but this infini-ops-core has ABI version " +
                             std::to_string(INFINI_OPS_ABI_VERSION) +
                             "; upgrade the older of the two");
  }
  std::memcpy(&table_, table, std::min<size_t>(table->size, sizeof(table_)));
  if (table_.prepare == nullptr) {
    throw std::runtime_error(path +
                             " has no `prepare` within its table's `size`");
  }
}

py::object Library::Prepare(py::handle call, int index,
                            const std::string& variant) const {
  const Frame frame(call.attr("arguments"));
  if (const char* reason = WhyNotExpressible(frame)) return py::str(reason);
  const CallContext context = ContextOf(call, frame);
  Crossing crossing(context, frame);
  InfiniOpsKernel kernel{sizeof(InfiniOpsKernel), INFINI_OPS_ABI_VERSION};
  const int32_t status =
      table_.prepare(context.operator_name.c_str(), index, variant.c_str(),
                     &crossing.call, &kernel);
  if (status == INFINI_OPS_DECLINED) return crossing.Message();
  crossing.Check(status);
  if (kernel.run == nullptr) {
    Raise("ExecutionError", context.operator_name, "`prepare` set no `run`");
  }
  return py::cast(std::make_shared<NativeKernel>(kernel, context));
}

py::list Library::Entries() const {
  py::list entries;
  for (int32_t i = 0; table_.list_entries != nullptr; ++i) {
    const InfiniOpsEntry* entry = table_.list_entries(i);
    if (entry == nullptr) break;
    entries.append(py::make_tuple(entry->operator_name, entry->index,
                                  entry->schema_version));
  }
  return entries;
}

py::object Library::ListVariants(py::handle call, int index) const {
  if (table_.list_variants == nullptr) return py::list();
  const Frame frame(call.attr("arguments"));
  const CallContext context = ContextOf(call, frame);
  Crossing crossing(context, frame);
  crossing.Check(table_.list_variants(context.operator_name.c_str(), index,
                                      &crossing.call));
  return crossing.Message().attr("split")();
}

}  // namespace infini_ops
