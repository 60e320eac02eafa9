// Kernels that test NVIDIA's side of the emulator. They use nothing of the library's.
#define KERNEL(threads) extern "C" __global__ void __launch_bounds__(threads, 1)

using u32 = unsigned;
using u64 = unsigned long long;

extern __shared__ unsigned char block_memory[];

struct Probe {
  alignas(64) u64 map[16];
  u32* data;
  u32 choice;
};

inline u32* shared() { return reinterpret_cast<u32*>(block_memory); }
inline u32 address(u32 byte) { return __cvta_generic_to_shared(block_memory + byte); }
inline u32 barrier() { return address(8192); }

inline void expect(u32 bytes) {
  asm("mbarrier.init.shared::cta.b64 [%0], 1;"
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier()),
      "r"(bytes));
}

inline void wait() {
  asm("{.reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], 0;"
      "@!p bra again;}" ::"r"(barrier()));
}

inline void sync_cluster() { asm("barrier.cluster.arrive; barrier.cluster.wait;"); }

// The map's box is 16 rows of `width` bytes. Its last 32 bytes, transposed, are the right operand.
// `data` is the left operand, 64 rows of 32 bytes, and then the result, [64][16].
KERNEL(128) product(const __grid_constant__ Probe probe) {
  const u32 width = probe.choice % 256, is_tf32 = probe.choice / 256;
  if (threadIdx.x == 0) {
    expect(16 * width);
    asm("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {0, 0}], [%2];" ::"r"(address(0)),
        "l"(probe.map), "r"(barrier()));
  }
  __syncthreads();
  wait();
  const u32 row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4, place = threadIdx.x % 4;
  const u32* a = probe.data + 8 * row + place;
  const u64 mode = 3 - width / 64,
            right = mode << 62 | u64(width / 2) << 32 | address(width - 32) / 16;
  float d[8];
#define PRODUCT(shape_and_types)                                                            \
  asm("wgmma.fence.sync.aligned; wgmma.mma_async.sync.aligned." shape_and_types             \
      " {%0,%1,%2,%3,%4,%5,%6,%7}, {%8,%9,%10,%11}, %12, 0, 1, 1;"                          \
      "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"                   \
      : "=f"(d[0]), "=f"(d[1]), "=f"(d[2]), "=f"(d[3]), "=f"(d[4]), "=f"(d[5]), "=f"(d[6]), \
        "=f"(d[7])                                                                          \
      : "r"(a[0]), "r"(a[64]), "r"(a[4]), "r"(a[68]), "l"(right))
  if (is_tf32) {
    PRODUCT("m64n16k8.f32.tf32.tf32");
  } else {
    PRODUCT("m64n16k32.f32.e4m3.e4m3");
  }
  for (int r = 0; r < 8; ++r) {
    probe.data[512 + 16 * (row + r / 2 % 2 * 8) + r / 4 * 8 + 2 * place + r % 2] =
        __float_as_uint(d[r]);
  }
}

// Two blocks swap 32 words each. `choice` 1 skips the wait, and 2 expects too many bytes.
KERNEL(32) __cluster_dims__(2) swap(const Probe probe) {
  u32 &own = probe.data[32 * blockIdx.x + threadIdx.x], there;
  if (threadIdx.x == 0) expect(probe.choice == 2 ? 132 : 128);
  sync_cluster();
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(there) : "r"(address(0)), "r"(blockIdx.x ^ 1));
  asm("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2+8192];" ::"r"(
          there + 4 * threadIdx.x),
      "r"(own), "r"(there));
  if (probe.choice != 1) wait();
  own = shared()[threadIdx.x];
  wait();
  sync_cluster();
}

KERNEL(32) __cluster_dims__(2) write_to_ended_block(const Probe) {
  if (blockIdx.x == 1)
    asm("{.reg .b32 there; mapa.shared::cluster.u32 there, %0, 0;"
        "st.shared::cluster.u32 [there], 0;}" ::"r"(address(0)));
}

KERNEL(384) ask_for_too_many_registers(const Probe) {
  if (threadIdx.x < 128) asm("setmaxnreg.dec.sync.aligned.u32 32;");
  if (threadIdx.x >= 128) asm("setmaxnreg.inc.sync.aligned.u32 240;");
}

KERNEL(32) spin(const Probe probe) {
  for (u32 seen = 0; !seen;)
    asm("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(probe.data));
}

KERNEL(32) loop(const Probe probe) {
  while (!*static_cast<volatile u32*>(probe.data)) {
  }
}

KERNEL(32) skip_vote(const Probe) {
  if (threadIdx.x != 7) __ballot_sync(~0u, true);
  __syncwarp();
}

KERNEL(32) write_shared(const Probe probe) { shared()[probe.choice] = 0; }

KERNEL(32) use_unknown_instruction(const Probe) { asm("pmevent 1;"); }
