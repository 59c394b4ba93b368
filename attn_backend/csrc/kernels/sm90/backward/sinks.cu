// The sinks' gradient, as `sink_gradient` in kernels/gradients.py defines it. A block sums one
// head's rows, in a fixed order.
#include "attention/logits.cuh"
#include "kernels/sm90/backward/params.cuh"

constexpr int kThreads = 1024;

DEVICE float warp_sum(float value) {
  UNROLL
  for (int apart = 1; apart < 32; apart *= 2) value += __shfl_xor_sync(kAllLanes, value, apart);
  return value;
}

extern "C" __global__ __launch_bounds__(kThreads, 1) void attn_backend_sm90_backward_sinks(
    const __grid_constant__ BackwardParams p) {
  __shared__ float of_warps[kThreads / 32];
  const int head = blockIdx.x, warp = warp_index();
  const u32 tokens = p.lse_tokens, rows = p.cu_seqlens_q ? tokens : tokens * p.requests;
  const float sink = read_sink(p, head);
  float sum = 0;
  for (u32 row = threadIdx.x; row < rows; row += kThreads) {
    const i64 entry = (i64(row / tokens) * p.q_heads + head) * tokens + row % tokens;
    const float lse = p.lse[entry], delta = p.delta[entry];
    sum -= lse == -infinity() ? 0 : ptx::exp2((sink - lse) * kLog2E) * delta;
  }
  sum = warp_sum(sum);
  if (lane_index() == 0) of_warps[warp] = sum;
  __syncthreads();
  sum = warp_sum(of_warps[lane_index()]);
  if (threadIdx.x == 0) p.d_sinks[head] = sum;
}
