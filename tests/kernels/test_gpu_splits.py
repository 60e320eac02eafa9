"""Few queries on many keys, for which Hopper's forward kernel packs heads and splits keys."""

import numpy as np
import pytest
from support import backends
from support.attention import models
from support.attention.accuracy import check
from support.attention.problems import SCORE_TERMS, cases, make, random_segment_ids, step
from support.cache import serving
from support.cache.model import FLOAT8, INT8, Model
from support.gpu import dry_gpu

on_a_gpu = backends.only(backends.GPU)


@on_a_gpu
@cases(
    one_tile=dict(T=17, N=8),
    many_rows=dict(T=2, N=32, K=1, sinks=True),
    spare_rows=dict(T=40, N=7, K=1, softcap=3.0, D=64),
    window=dict(T=70, local_window_size=(700, 0), D=96),
    wide=dict(T=33, D=256),
)
def test_sequences_of_unequal_length(backend, case):
    """The short ones have fewer blocks than the long one has splits, and rows that see no key."""
    check(step(backend, lengths=[3000, 300, 9], **case))


@pytest.mark.memcheck
@on_a_gpu
def test_more_sequences_than_a_warp_has_lanes(backend):
    lengths = [1100 if b % 17 == 3 else 20 + b for b in range(35)]
    counts = [b % 21 for b in range(35)]
    problem = step(backend, T=20, lengths=lengths, N=2, K=1, D=64, query_seq_lengths=counts)
    output = check(problem)["output"]
    traced = {name: x for name, x in problem.options.items() if isinstance(x, np.ndarray)}
    alone = backend.jit(problem.attend)(problem.inputs, **traced)["output"]
    assert np.asarray(alone).tobytes() == output.tobytes()  # with no low bits


@on_a_gpu
@pytest.mark.parametrize("option", ["mask", "query_segment_ids"])
def test_what_an_option_says_of_padding_changes_no_bit(backend, option):
    arrays = make(backend, B=1, T=48, S=1024, N=8, K=1, D=64).inputs

    def attend(shown):
        """`shown` [T] tells which queries the option lets see the keys."""
        ids = {option: 1 - shown[None], "key_value_segment_ids": np.zeros((1, 1024), np.int32)}
        given = {option: np.tile(shown[:, None] == 1, 1024)} if option == "mask" else ids
        results = backend.attention(**arrays, **given, query_seq_lengths=[45], return_residual=True)
        return [x.tobytes() for x in results]

    assert attend(np.ones(48, np.int32)) == attend(np.int32(np.arange(48) < 45))


@on_a_gpu
def test_with_every_option_that_takes_a_tile_for_each_head(backend):
    options = {"bias": "1NTS", "mask": "B1TS", "model": models.nonlinear, **SCORE_TERMS}
    options["query_segment_ids"] = random_segment_ids(2, 140, 400)
    options["key_value_segment_ids"] = random_segment_ids(2, 1200, 700)
    check(make(backend, T=140, S=1200, N=2, K=1, return_residual=True, **options))


@pytest.mark.memcheck
@on_a_gpu
@cases(contiguous={}, paged=dict(page_size=16, layers=3))
def test_chunks_on_a_long_cache(backend, case):
    sequences = serving.make(backend, B=3, capacity=1500, N=6, K=2, **case)
    sequences.check([1300, 0, 500], (50, [50, 45, 0]), (50, [1, 50, 43]))


@pytest.mark.memcheck
@on_a_gpu
@cases(
    pages=dict(page_size=16, N=8, K=2),
    float8_pages=dict(page_size=16, stored=FLOAT8, layers=2),
    int8_wide=dict(stored=INT8, D=256, Dv=128),
    fixed_circular=dict(stored=FLOAT8, fixed=1, circular=True, local_window_size=(600, 0)),
)
def test_packed_chunks_beside_single_tokens(backend, case):
    """Each takes several blocks of keys, and the circular cache goes round."""
    model = Model(backend, B=3, capacity=1056 if "circular" in case else 1408, **case)
    for counts in ([450, 1, 0], [450, 130, 17], [450, 1, 1], [1, 0, 40]):
        assert model.step(counts, 450, "token_starts").all()


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("sizes", "launches"),
    [
        (dict(T=17, S=4096), 3),
        (dict(T=17, S=4096, batch_invariant=True), 2),
        (dict(T=28, S=4096, N=2, batch_invariant=True), 2),
        (dict(T=17, S=512), 1),
        (dict(T=1024, S=1024), 1),
    ],
)
def test_which_calls_split(sizes, launches):
    problem = make(backends.GPU, B=1, K=1, **{"N": 4} | sizes)
    (call,) = dry_gpu.calls_for_an_h100("", problem.attend, problem.inputs)
    assert (call.handler, dry_gpu.run(call)) == ("attention_forward", launches)
