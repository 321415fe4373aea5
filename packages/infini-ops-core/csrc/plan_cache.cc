#include "plan_cache.h"

#include <algorithm>
#include <cstddef>
#include <utility>

#include "layout_class.h"
#include "overlap.h"
#include "profiler.h"

namespace infini_ops {
namespace {

// Operators past this many share a thread's slots; the epoch tells them apart.
constexpr size_t kRecentSlots = 128;

uint64_t NextEpoch() {
  static uint64_t epoch = 0;
  return ++epoch;
}

std::vector<PlanCache*>& AllCaches() {
  static auto& caches = *new std::vector<PlanCache*>;
  return caches;
}

int64_t AlignmentClass(const void* data) {
  if (data == nullptr) return 0xff;
  return __builtin_ctzll(reinterpret_cast<uintptr_t>(data) |
                         INFINI_OPS_MAX_ALIGNMENT);
}

int64_t WordAt(const InfiniOpsTensor& tensor, size_t offset) {
  return TorchSymbols::FieldOf<int64_t>(&tensor, offset);
}

// All that the shared checks and the tuner read from sizes and strides.
int64_t LayoutFamily(const InfiniOpsTensor& tensor) {
  const LayoutClass layout(tensor);
  const bool overlaps =
      layout.order != LayoutClass::kContiguous && OverlapsItself(tensor);
  return layout.order << 3 | layout.is_unaligned << 2 | overlaps << 1 |
         IsEmpty(tensor);
}

// The one definition of the key. Stops when `take(word)` returns false. A word
// that fixes how many follow comes before them, so no key is a prefix of
// another.
template <bool kExact = true, typename Take>
bool VisitKey(const KeySource& source, Take take) {
  if (!take(source.config) || !take(source.switches)) return false;
  const Frame& frame = source.frame;
  for (int i = 0; i < frame.count; ++i) {
    const InfiniOpsValue& value = frame.values[i];
    if (!take(int64_t{value.count} << 8 | static_cast<int>(frame.kinds[i]))) {
      return false;
    }
    for (int k = 0; k < value.count; ++k) {
      const InfiniOpsTensor& tensor = value.as.tensor[k];
      // The rank and the dtype, then the device's type and index. No rank
      // reaches the byte that takes the alignment.
      if (!take(WordAt(tensor, offsetof(InfiniOpsTensor, ndim)) |
                AlignmentClass(tensor.data) << 24) ||
          !take(WordAt(tensor, offsetof(InfiniOpsTensor, device_type)))) {
        return false;
      }
      if (!kExact && !take(LayoutFamily(tensor))) return false;
      for (int dim = 0; kExact && dim < tensor.ndim; ++dim) {
        if (!take(tensor.shape[dim]) || !take(tensor.strides[dim]))
          return false;
      }
    }
    if ((source.keyed_values >> i & 1) == 0) continue;
    if (frame.kinds[i] == Kind::kIntegers) {
      if (!take(frame.spans[i])) return false;
      for (int64_t k = 0; k < frame.spans[i]; ++k) {
        if (!take(value.as.integers[k])) return false;
      }
      continue;
    }
    if (frame.kinds[i] == Kind::kTensorList) continue;  // An empty list.
    if (frame.kinds[i] != Kind::kString) {
      if (!take(value.as.integer)) return false;
      continue;
    }
    if (!take(PyUnicode_GET_LENGTH(frame.objects[i]))) return false;
    const char* letter = value.as.string;
    do {
      if (!take(*letter)) return false;
    } while (*letter++ != '\0');
  }
  return true;
}

bool Matches(const KeySource& source, const PlanCache::Key& key) {
  const int64_t* next = key.data();
  return VisitKey(source, [&](int64_t word) { return *next++ == word; });
}

}  // namespace

// Owns nothing, so a thread that exits has nothing to destroy.
struct PlanCache::Recent {
  uint64_t epoch;
  Map::value_type* entries[2];
};

size_t PlanCache::Hash::operator()(const Key& key) const {
  uint64_t hash = 0;
  for (int64_t word : key) {
    hash = ((hash << 5 | hash >> 59) ^ word) * 0x9e3779b97f4a7c15;
  }
  return hash;
}

PlanCache::PlanCache() : id_(AllCaches().size()), epoch_(NextEpoch()) {
  AllCaches().push_back(this);
}

PlanCache::~PlanCache() { AllCaches()[id_] = nullptr; }

PlanCache::Recent& PlanCache::RecentOfThisThread() const {
  thread_local Recent slots[kRecentSlots];
  Recent& recent = slots[id_ % kRecentSlots];
  if (recent.epoch != epoch_) recent = {epoch_, {}};
  return recent;
}

const PlanCache::Key& PlanCache::BuildKey(const KeySource& source) {
  scratch_.clear();
  VisitKey(source,
           [&](int64_t word) { return scratch_.push_back(word), true; });
  return scratch_;
}

py::bytes PlanCache::FamilyOf(const KeySource& source) {
  scratch_.clear();
  VisitKey</*kExact=*/false>(
      source, [&](int64_t word) { return scratch_.push_back(word), true; });
  return {reinterpret_cast<const char*>(scratch_.data()),
          scratch_.size() * sizeof(int64_t)};
}

template <bool kProfiled>
std::shared_ptr<Plan> PlanCache::Find(const KeySource& source) {
  Map::value_type** recent = RecentOfThisThread().entries;
  Map::value_type*& newest = recent[0];
  Map::value_type*& older = recent[1];
  const bool is_recent = InRange<kProfiled>(kMatchRange, [&] {
    if (newest != nullptr && Matches(source, newest->first)) return true;
    if (older == nullptr || !Matches(source, older->first)) return false;
    std::swap(newest, older);
    return true;
  });
  if (!is_recent) {
    const Key* key =
        InRange<kProfiled>(kKeyRange, [&] { return &BuildKey(source); });
    const auto found =
        InRange<kProfiled>(kLookupRange, [&] { return entries_.find(*key); });
    if (found == entries_.end()) return nullptr;
    older = std::exchange(newest, &*found);
  }
  newest->second.last_use = ++clock_;
  return newest->second.plan;
}

template std::shared_ptr<Plan> PlanCache::Find<false>(const KeySource&);
template std::shared_ptr<Plan> PlanCache::Find<true>(const KeySource&);

// Here and below, plans are destroyed only once the map is consistent again:
// releasing their Python objects can run any code.
void PlanCache::Erase(const KeySource& source) {
  const auto node = entries_.extract(BuildKey(source));
  epoch_ = NextEpoch();
}

void PlanCache::Insert(const KeySource& source, std::shared_ptr<Plan> plan,
                       uint64_t generation) {
  if (generation != generation_) return;
  std::vector<std::shared_ptr<Plan>> evicted;
  py::object families;
  if (entries_.size() >= kCapacity) {
    families = std::exchange(families_, py::dict());
    EvictOlderHalf(evicted);
  }
  auto& [newest, older] = RecentOfThisThread().entries;
  older = std::exchange(
      newest,
      &*entries_.try_emplace(BuildKey(source), Value{plan, ++clock_}).first);
}

void PlanCache::EvictOlderHalf(std::vector<std::shared_ptr<Plan>>& evicted) {
  std::vector<uint64_t> uses;
  for (const auto& entry : entries_) uses.push_back(entry.second.last_use);
  const auto median = uses.begin() + uses.size() / 2;
  std::nth_element(uses.begin(), median, uses.end());
  for (auto entry = entries_.begin(); entry != entries_.end();) {
    if (entry->second.last_use < *median) {
      evicted.push_back(std::move(entry->second.plan));
      entry = entries_.erase(entry);
    } else {
      ++entry;
    }
  }
  epoch_ = NextEpoch();
}

void PlanCache::Clear() {
  const py::dict families = std::exchange(families_, py::dict());
  const Map dropped = std::exchange(entries_, {});
  epoch_ = NextEpoch();
  ++generation_;
}

void PlanCache::ClearAll() {
  for (size_t i = 0; i < AllCaches().size(); ++i) {
    if (PlanCache* cache = AllCaches()[i]) cache->Clear();
  }
}

}  // namespace infini_ops
