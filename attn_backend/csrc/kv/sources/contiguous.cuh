// Keys in consecutive rows. The origin is a request's index in padded tensors, where each request
// is one page, and its first token in packed ones.
#pragma once
#include "kv/place.cuh"

struct ContiguousKeys {
  DEVICE static KeyPlace locate(const AttentionParams& p, int origin, int key) {
    return p.padded_keys ? KeyPlace{origin, key} : KeyPlace{0, origin + key};
  }

  DEVICE static void prefetch(const AttentionParams&, int, int) {}
};
