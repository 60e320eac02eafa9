"""Every variant of the GPU kernels gets a layout that the hardware allows."""

import dataclasses
import itertools
import re

import jax
import jax.numpy as jnp
import pytest
from support.attention import models
from support.gpu.builds import with_mods

import jax_gqa
from jax_gqa._attention.backends import sm90_traits
from jax_gqa._attention.backends.gpu import (
    HEAD_SIZES,
    HOPPER_SIZES,
    FloatType,
    Variant,
    tile_channels,
)
from jax_gqa._jit import compiler, devices

PASSES = (sm90_traits.forward, sm90_traits.backward, sm90_traits.score_grad)


def variants(head_sizes):
    sizes = {tile_channels(*pair) for pair in itertools.product(head_sizes, repeat=2)}
    biases = ({}, {"bias": FloatType.FLOAT32}, {"bias": FloatType.FLOAT16, "copyable_bias": True})
    for size, bias, dropout, segments in itertools.product(sizes, biases, *[(False, True)] * 2):
        yield Variant(True, *size, dropout=dropout, segments=segments, **bias)


@pytest.mark.parametrize("choose", PASSES)
def test_layouts_fit_in_a_multiprocessor(choose):
    sizes = HOPPER_SIZES if choose is sm90_traits.score_grad else HEAD_SIZES
    for layout in map(choose, variants(sizes)):
        assert layout.shared_bytes <= sm90_traits.SHARED_LIMIT, layout
        at_launch = 65536 // layout.threads // 8 * 8
        assert sum(layout.registers) <= at_launch * len(layout.registers), layout
        assert all(count % 8 == 0 and 24 <= count <= 256 for count in layout.registers), layout


def test_tile_channels_hold_every_head_size():
    for sizes in itertools.product(range(2, 513, 10), repeat=2):
        chosen = tile_channels(*sizes)
        assert all(tile >= size for tile, size in zip(chosen, sizes, strict=True))


@pytest.mark.parametrize("sizes", [(64, 64), (96, 96), (128, 128), (192, 128), (256, 256)])
def test_common_head_sizes_have_their_own_tiles(sizes):
    assert tile_channels(*sizes) == sizes


def test_shared_memory_is_counted_by_buffer():
    layout = sm90_traits.ForwardTraits(
        variant=Variant(True, 128, 128, dropout=True),
        query_tile=128,
        key_tile=128,
        query_stages=2,
        key_stages=2,
    )
    queries, keys_and_values, masks, control = 2 * 32, 2 * 64, 2 * 16, 1
    assert layout.shared_bytes == 1024 * (queries + keys_and_values + masks + control)


@pytest.mark.parametrize("choose", PASSES[:2])
@pytest.mark.parametrize("size", [64, 128, 256])
def test_a_mask_mod_keeps_the_tuned_traits(choose, size):
    plain = Variant(True, size, size, low_bits=True)
    masked = choose(dataclasses.replace(plain, **with_mods(models.diffusion)))
    assert dataclasses.replace(masked, variant=plain) == choose(plain)


@pytest.mark.parametrize("keys", [160, 224])
def test_a_mask_mod_reads_no_further_than_its_block(keys):
    """The kernel evaluates it 32 keys at a time. A call with few queries has no tiles."""
    fields = with_mods(models.diffusion) | {"tiles": False, "max_logit": True}
    assert sm90_traits.forward(Variant(True, 64, 64, **fields), None, 8, keys).key_tile % 32 == 0


@pytest.mark.parametrize("size", [64, 80, 128, 192, 256])
@pytest.mark.parametrize(("queries", "keys"), [(40, 90), (550, 90), (550, 330), (1024, 5000)])
def test_further_results_change_no_block_of_keys(size, queries, keys):
    """Those would change the output's bits."""
    variants = (
        Variant(True, size, size, low_bits=low_bits, max_logit=max_logit)
        for low_bits, max_logit in itertools.product((False, True), repeat=2)
    )
    chosen = (sm90_traits.forward(x, None, queries, keys, True, True) for x in variants)
    assert len({traits.key_tile for traits in chosen}) == 1


def binary_keys(batch, queries, keys, heads, **options):
    query = jax.ShapeDtypeStruct((batch, queries, heads, 64), jnp.bfloat16)
    key = jax.ShapeDtypeStruct((batch, keys, 2, 64), jnp.bfloat16)

    def loss(query, key):
        return jax_gqa.attention(query, key, key, implementation="native", **options).sum()

    text = jax.jit(jax.grad(loss)).trace(query, key).lower(lowering_platforms=("cuda",)).as_text()
    return re.findall(r'binary_key = "(\w+)"', text)


@pytest.mark.nvrtc
def test_shapes_and_windows_share_a_binary(monkeypatch, tmp_path):
    """Only the keys matter here. test_hopper_builds.py compiles the kernels."""
    monkeypatch.setenv("JAX_GQA_TARGET", "sm_90")
    idle = dataclasses.replace(compiler.require(devices.HOPPER), compile=lambda *_: (b"none", ""))
    monkeypatch.setattr(compiler, "require", lambda target: idle)
    # Neither cache may keep an empty binary for other tests to find.
    monkeypatch.setattr(compiler, "_build", compiler._build.__wrapped__)
    monkeypatch.setenv("JAX_GQA_CACHE_DIR", str(tmp_path))
    forward, backward = binary_keys(1, 128, 128, 2)
    assert binary_keys(3, 77, 1000, 6, is_causal=True, scale=0.3) == [forward, backward]
    assert binary_keys(2, 17, 9, 4, local_window_size=3, query_seq_lengths=[1, 2]) == [
        forward,
        backward,
    ]
    assert binary_keys(1, 128, 128, 2, reproducible=True)[0] == forward
    assert {forward, backward}.isdisjoint(binary_keys(1, 128, 128, 2, softcap=5.0))


@pytest.mark.parametrize(
    ("head", "value"), [(64, 64), (128, 128), (192, 128), (128, 192), (256, 256)]
)
def test_an_invariant_call_has_the_same_blocks_of_keys_in_every_form(head, value):
    for bias in FloatType.NONE, FloatType.BFLOAT16:
        key_tiles = {
            sm90_traits.forward(
                Variant(
                    True,
                    head,
                    value,
                    bias=bias,
                    copyable_bias=bool(bias) and copyable,
                    low_bits=low_bits,
                    batch_invariant=True,
                ),
                group,
            ).key_tile
            for copyable, low_bits, group in itertools.product(
                (False, True), (False, True), (None, 4)
            )
        }
        assert len(key_tiles) == 1
