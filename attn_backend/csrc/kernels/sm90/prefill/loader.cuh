// The warps that keep the rings of Q, K and V full.
#pragma once
#include "kernels/sm90/loads.cuh"
#include "kernels/sm90/prefill/layout.cuh"
#include "kernels/sm90/scheduler.cuh"

namespace sm90::prefill {

enum Loads { kQueries = 1, kKeys = 2, kValues = 4 };

template <int kLoads>
class Loader {
  const AttentionParams& p;
  const TensorMaps& maps;
  QueryRing queries;
  Either<kDequantisesKeys, QuantisedKeyRing, KeyRing> keys;
  Either<kDequantisesValues, QuantisedValueRing, ValueRing> values;
  u32 landed_phase = 0;

 public:
  DEVICE Loader(const AttentionParams& p, const TensorMaps& maps) : p(p), maps(maps) {
    if (kLoads & kQueries) ptx::prefetch_tensor_map(maps.q);
    if (kLoads & kKeys && !kCompact) ptx::prefetch_tensor_map(maps.k);
    if (kLoads & kValues && !kCompact) ptx::prefetch_tensor_map(maps.v);
  }

  // For a warp that does nothing else.
  DEVICE void run() {
    ptx::wait_for_previous_kernel();
    for (WorkRing ring;; ring.release()) {
      const WorkTile& work = ring.wait_for_tile();
      if (uniform(work.keys.steps) == 0) return;
      load(work, [] {});
    }
  }

  // Calls `once_started` when Q and the first keys are on their way.
  template <class Function>
  DEVICE void load(const WorkTile& work, Function once_started) {
    if constexpr (kLoads == kQueries) return load_queries<QueryTile>(p, maps.q, work.rows, queries);
    const int steps = uniform(work.keys.steps), kv_head = uniform(work.rows.kv_head);
    for_each_key_tile(p, work, steps, [&](int key, KeyPlace place, int steps_left) {
      if constexpr ((kLoads & kKeys) != 0) {
        report_progress(steps, steps_left);
        load_keys(kv_head, place);
      }
      if (kLoads & kQueries && steps_left == steps) {
        load_queries<QueryTile>(p, maps.q, work.rows, queries);
        once_started();
      }
      if constexpr ((kLoads & kValues) != 0 && !kCompact)
        load_values(work.keys.valid, key, kv_head, place);
    });
  }

 private:
  DEVICE void load_keys(int kv_head, KeyPlace place) {
    keys.wait_empty();
    if constexpr (kCompact)
      load_whole_runs<kRunKeys * kTokenBytes>(p, keys.data(), keys.full(), kv_head, place);
    else
      load_runs<CachedKeyTile>(keys.data(), maps.k, keys.full(), kv_head, place);
    keys.advance();
  }

  // A tile with dead slots signals another barrier, so that they can be zeroed before the consumers
  // see it. The dequantisers zero those of their own tiles.
  DEVICE void load_values(Span valid, int key, int kv_head, KeyPlace place) {
    const bool has_dead_slots =
        !kDequantisesValues &&
        __any_sync(kAllLanes,
                   place.page >= 0 && !valid.covers(key + lane_index() * kRunKeys, kRunKeys));
    values.wait_empty();
    load_runs<CachedValueTile>(values.data(), maps.v,
                               has_dead_slots ? kValuesLanded : values.full(), kv_head, place);
    if (!has_dead_slots) return values.advance();
    ptx::mbarrier_wait(kValuesLanded, landed_phase);
    landed_phase ^= 1;
    zero_dead_values<8>(values.data(), key, valid, 0);
    ptx::fence_async_proxy();
    values.publish();
  }
};

// A scheduler that loads each item before it takes the next.
class LoadingScheduler : public Scheduler {
  Loader<kQueries | kKeys | kValues> loader;

 public:
  DEVICE LoadingScheduler(const AttentionParams& p, const TensorMaps& maps)
      : Scheduler(p), loader(p, maps) {}

  DEVICE void complete(bool is_last) {
    ptx::wait_for_previous_kernel();
    loader.load(accepted(), [&] { Scheduler::complete(is_last); });
  }
};

}  // namespace sm90::prefill
