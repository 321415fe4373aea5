// One operator's plans: a bounded map, and each thread's two most recent
// entries. The GIL guards it all.

#ifndef INFINI_OPS_PLAN_CACHE_H_
#define INFINI_OPS_PLAN_CACHE_H_

#include <cstdint>
#include <memory>
#include <unordered_map>
#include <vector>

#include "frame.h"
#include "plan.h"
#include "pooled.h"

namespace infini_ops {

// What a plan is valid for, read where it lies.
struct KeySource {
  const Frame& frame;
  uint32_t
      keyed_values;  // Bit `i`: parameter `i` counts by value, not only kind.
  int64_t config;
  int64_t switches;
};

class PlanCache {
 public:
  using Key = PooledVector<int64_t>;

  static constexpr size_t kCapacity = 2048;

  PlanCache();
  ~PlanCache();

  template <bool kProfiled>
  std::shared_ptr<Plan> Find(const KeySource& source);
  // For a cache that only remembers keys. It must not be dereferenced.
  static std::shared_ptr<Plan> Mark() {
    return {std::shared_ptr<Plan>(), reinterpret_cast<Plan*>(alignof(Plan))};
  }

  void Erase(const KeySource& source);

  // Ignored if the cache was cleared since `generation()` was read: the plan
  // may rest on a choice that no longer holds.
  void Insert(const KeySource& source, std::shared_ptr<Plan> plan,
              uint64_t generation);

  // Equal for calls that differ only in sizes and strides, and not in their
  // class of layout.
  py::bytes FamilyOf(const KeySource& source);

  // What Python remembers of each family. It is replaced whenever plans are
  // cleared or evicted, which bounds it.
  py::dict families() const { return families_; }

  uint64_t generation() const { return generation_; }
  size_t size() const { return entries_.size(); }
  void Clear();
  static void ClearAll();

 private:
  struct Value {
    std::shared_ptr<Plan> plan;
    uint64_t last_use;
  };
  struct Hash {
    size_t operator()(const Key& key) const;
  };
  using Map = std::unordered_map<Key, Value, Hash, std::equal_to<Key>,
                                 Pooled<std::pair<const Key, Value>>>;
  struct Recent;

  Recent& RecentOfThisThread() const;
  const Key& BuildKey(const KeySource& source);
  void EvictOlderHalf(std::vector<std::shared_ptr<Plan>>& evicted);

  Map entries_;
  py::dict families_;
  Key scratch_;
  size_t id_;
  uint64_t epoch_;  // Changes whenever an entry goes; unique across caches.
  uint64_t generation_ = 0;
  uint64_t clock_ = 0;
};

}  // namespace infini_ops

#endif  // INFINI_OPS_PLAN_CACHE_H_
