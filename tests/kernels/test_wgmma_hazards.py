"""No Hopper kernel writes a register that an unfinished wgmma uses.

Assemblers before CUDA 13.3 can cause that: NVIDIA's release notes for 13.2 call it "Data Race in
WGMMA A/B Register Copy Propagation". `.ci/run old_nvrtc` repeats them with NVRTC 12.4 and 13.0.
"""

import pytest
from support.attention import models
from support.gpu import binaries, wgmma_hazards
from support.gpu.builds import FITTED, PASSES, TUNED, differentiated, with_mods

from jax_gqa._attention.backends import sm90_traits
from jax_gqa._attention.backends.gpu import Variant
from jax_gqa._jit import compiler, devices

# The pattern of the release notes. One load feeds two products, and copies protect their inputs.
COPIES_AFTER_WAITS = r"""
#define MULTIPLY(a, b)                                                                     \
  asm volatile("{.reg .b32 a<4>; mov.b32 a0, %4; mov.b32 a1, %4; mov.b32 a2, %5;"          \
               "mov.b32 a3, %5; wgmma.fence.sync.aligned;"                                 \
               "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16"                         \
               " {%0, %1, %2, %3}, {a0, a1, a2, a3}, %6, 1, 1, 1, 0;"                      \
               "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;}"        \
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                            \
               : "r"(a), "r"(b), "l"(right) : "memory")

extern "C" __global__ void multiply(float* out, unsigned long long right, int steps) {
  float d[4] = {};
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    unsigned x[4];
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                 : "r"(16 * threadIdx.x + 2048 * step));
    MULTIPLY(x[0], x[1]);
    MULTIPLY(x[2], x[3]);
  }
  asm volatile("wgmma.wait_group.sync.aligned 0;"
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) :: "memory");
  for (int i = 0; i < 4; ++i) out[4 * threadIdx.x + i] = d[i];
}
"""
FIRST = "HGMMA.64x8x16.F32 R24, R8, gdesc[UR4], R24, gsb0"
SECOND = "HGMMA.64x8x16.F32 R24, R12, gdesc[UR4], R24, gsb0"
WAIT_FOR_ALL, WAIT_FOR_OLDER = (f"WARPGROUP.DEPBAR.LE gsb0, 0x{count}" for count in (0, 1))


@pytest.mark.parametrize(
    ("lines", "offenders"),
    [
        ([FIRST, "MOV R11, R0"], ["MOV R11, R0"]),
        ([FIRST, "MOV R27, R0"], ["MOV R27, R0"]),
        ([FIRST, "MOV R12, R8", "STS [R8], R9", "ISETP.NE.AND P0, PT, R8, RZ, PT"], []),
        ([FIRST, WAIT_FOR_ALL, "MOV R8, R0"], []),
        ([FIRST, SECOND, WAIT_FOR_OLDER, "MOV R8, R0", "MOV R12, R0"], ["MOV R12, R0"]),
        ([FIRST.removesuffix(", gsb0"), WAIT_FOR_ALL, "MOV R8, R0"], ["MOV R8, R0"]),
        ([FIRST, "LDS.64 R6, [R0]", "LDS.128 R6, [R0]"], ["LDS.128 R6, [R0]"]),
        ([FIRST, "SHFL.IDX PT, R9, R0, RZ, 0x1f"], ["SHFL.IDX PT, R9, R0, RZ, 0x1f"]),
        ([FIRST, "HGMMA.64x16x16.F32 R4, gdesc[UR4]"], ["HGMMA.64x16x16.F32 R4, gdesc[UR4]"]),
        ([FIRST, "@P0 BRA `(.L_x_0)", WAIT_FOR_ALL, ".L_x_0:", "MOV R8, R0"], ["MOV R8, R0"]),
        ([".L_x_0:", "MOV R8, R0", FIRST, "@P0 BRA `(.L_x_0)"], ["MOV R8, R0"]),
        ([".L_x_0:", "MOV R8, R0", FIRST, WAIT_FOR_ALL, "@P0 BRA `(.L_x_0)"], []),
    ],
)
def test_the_check_knows_a_hazard(lines, offenders):
    printed = [x if x.endswith(":") else f"/*0000*/ {x} ;" for x in (".text.f:", *lines, "EXIT")]
    assert wgmma_hazards.find("\n".join(printed)) == [f"/*0000*/ {x} ;" for x in offenders]


@pytest.mark.nvrtc
def test_nvidias_example_is_caught_under_the_assemblers_that_have_the_fault(kernel_folder):
    (kernel_folder / "multiply.cu").write_text(COPIES_AFTER_WAITS)
    binary = compiler.build("multiply.cu", {}, devices.HOPPER)
    hazards = wgmma_hazards.find(binaries.disassembly(binary))
    version = compiler.require(devices.HOPPER).name.removeprefix("NVRTC ")
    assert bool(hazards) == (tuple(map(int, version.split("."))) < (13, 3))


@pytest.mark.nvrtc
@pytest.mark.toolchains
@pytest.mark.parametrize(
    ("name", "choose"),
    [*((x, y) for x in TUNED for y in PASSES), ("d64-bias", sm90_traits.score_grad)],
)
def test_tuned_variants_have_no_hazard(name, choose):
    binary = choose(TUNED[name]).build()
    assert wgmma_hazards.find(binaries.disassembly(binary)) == []


@pytest.mark.nvrtc
@pytest.mark.toolchains
@pytest.mark.parametrize("name", FITTED)
def test_fitted_tiles_have_no_hazard(name):
    assert wgmma_hazards.find(binaries.disassembly(FITTED[name].build())) == []


@pytest.mark.nvrtc
@pytest.mark.toolchains
@pytest.mark.parametrize("choose", [differentiated, sm90_traits.backward])
def test_held_rows_beside_a_mask_mod_have_no_hazard(choose):
    binary = choose(Variant(True, 128, 128, **with_mods(models.diffusion))).build()
    assert wgmma_hazards.find(binaries.disassembly(binary)) == []


@pytest.mark.nvrtc
@pytest.mark.toolchains
def test_splitting_keys_has_no_hazard():
    binary = sm90_traits.forward(
        Variant(True, 128, 128, varlen=True, cached=True, paged=True), 7
    ).build()
    assert wgmma_hazards.find(binaries.disassembly(binary)) == []
