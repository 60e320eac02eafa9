"""The tiles that Hopper's kernels take for small heads, short lengths and forward mode."""

import numpy as np
import pytest
from support import backends
from support.attention.accuracy import check
from support.attention.problems import DROPOUT, cases, make, random_segment_ids
from support.gpu import kernel_targets

from jax_gqa._attention.backends import sm90, sm90_traits

pytestmark = backends.only(backends.GPU, memcheck=True)


@pytest.fixture
def built(backend, monkeypatch):
    """The traits of each Hopper kernel, in calls that count as large."""
    found, build = {}, sm90_traits.Traits.build

    def recording(traits):
        found[traits.kernel] = traits
        return build(traits)

    monkeypatch.setattr(sm90_traits.Traits, "build", recording)
    monkeypatch.setattr(sm90, "_MANY_ROWS", 0)

    def assert_built(kernel, **wanted):
        if kernel_targets.gpu_family(backend.dtype) == "hopper":
            fields = vars(found[kernel].variant) | vars(found[kernel])
            assert {name: fields[name] for name in wanted} == wanted

    return assert_built


def ragged(backend, T, S, **options):
    lengths = {"query_seq_lengths": [T, T // 3], "key_value_seq_lengths": [S, S - 70]}
    return make(backend, T=T, S=S, N=2, K=1, return_residual=True, **lengths, **options)


def test_two_blocks_of_112_keys(backend, built):
    check(ragged(backend, 197, 197, D=64, is_causal=True))
    built("forward", query_tile=128, key_tile=112)


def test_few_queries_of_24_channels(backend, built):
    check(ragged(backend, 50, 150, D=24, traced_scale=0.3))
    built("forward", head_dim=32, query_tile=64, key_tile=80)
    built("backward", head_dim=32, query_tile=64)


@pytest.mark.parametrize("size", [128, 256])
def test_one_consumer_takes_up_to_64_queries(backend, built, size):
    check(ragged(backend, 64, 300, D=size, sinks=True, is_causal=True, query_offset=[236, 100]))
    built("forward", query_tile=64)


def test_one_consumer_takes_the_packed_heads_of_split_keys(backend, built):
    check(ragged(backend, 27, 1500, D=64))
    built("forward", query_tile=64, packed_heads=2, splits_keys=True)


def test_three_consumers_take_rows_of_72_channels(backend, built):
    check(ragged(backend, 550, 330, D=72, is_causal=True, query_offset=[-90, 9]))
    built("forward", query_tile=192, key_tile=64)


@cases(d64=dict(D=64), d24=dict(D=24, traced_scale=-0.3))
def test_four_consumers_take_small_heads_with_no_diagonal(backend, built, case):
    of_four = check(ragged(backend, 470, 330, **case))
    built("forward", query_tile=256, key_tile=64)
    of_two = check(ragged(backend, 470, 330, return_max_logit=True, **case))
    built("forward", query_tile=128, key_tile=64)
    np.testing.assert_array_equal(of_two["output"], of_four["output"])
    check(ragged(backend, 470, 330, is_causal=True, **case))
    built("forward", query_tile=128, key_tile=112)


@pytest.mark.parametrize(("size", "keys"), [(160, 90), (256, 300)])
def test_wide_heads_take_few_keys_32_at_a_time(backend, built, size, keys):
    check(ragged(backend, 270, keys, D=size, is_causal=True, query_offset=[-90, 9]))
    built("forward", key_tile=32)


def test_long_rows_with_a_softcap(backend, built, monkeypatch):
    monkeypatch.setattr(sm90, "_LONG_KEYS", 8192)  # or so few queries would split them
    check(ragged(backend, 130, 4100, softcap=20.0))
    built("forward", ones_follow_values=True)


def test_tiles_of_64_queries_with_every_helper(backend, built):
    options = {"bias": "1NTS", "query_segment_ids": random_segment_ids(2, 168), **DROPOUT}
    check(ragged(backend, 168, 168, D=64, **options))
    built("backward", head_dim=64, query_tile=64)


@cases(
    shared=dict(bias="1NTS"),
    with_masks=dict(bias="B1TS", mask="1NTS", query_segment_ids=random_segment_ids(2, 330)),
    summed_over_queries=dict(bias="BN1S", alibi_slopes=True),
)
def test_a_bias_gradient_takes_two_blocks_of_queries(backend, built, case):
    """Some tiles have a block that sees no key, and one sequence ends within a first block."""
    options = {"is_causal": True, "query_offset": [-50, 70], "local_window_size": (150, 0)}
    check(ragged(backend, 330, 330, D=64, **options, **case))
    built("score_grad", query_blocks=2)


def test_72_channels_in_forward_mode(backend, built):
    check(ragged(backend, 470, 280, D=72, forward_mode=True, is_causal=True, query_offset=[-90, 9]))
    built("backward", head_dim=80)
    built("tangent", head_dim=80, query_parts=2)


def test_long_rows_in_forward_mode(backend, built):
    """P V sums the weights too. The second sequence leaves one CTA of each pair without queries."""
    problem = ragged(backend, 250, 4100, forward_mode=True, return_max_logit=True)
    problem.inputs["value"] += 50
    check(problem)
    built("forward", ones_follow_values=True)
    built("tangent", ones_follow_values=True, query_parts=2)


def test_sequences_that_share_a_large_bias(backend, built):
    """Some end early, which the scheduler cannot skip in this order."""
    lengths = {"query_seq_lengths": [100, 3, 1500], "key_value_seq_lengths": [1456, 90, 500]}
    check(make(backend, B=3, T=1500, S=1456, N=4, K=2, D=8, bias="1NTS", **lengths))
    built("forward", batch_is_minor=True, query_tile=192)
    built("backward", batch_is_minor=True)
