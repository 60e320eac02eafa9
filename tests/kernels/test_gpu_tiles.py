"""What only a GPU kernel can get wrong: many tiles for each block, and reads past an edge."""

import numpy as np
import pytest
from support import backends
from support.attention.accuracy import check
from support.attention.problems import cases, make, with_and_without_dropout

pytestmark = [
    backends.only(*backends.EACH_GPU_TILING),
    with_and_without_dropout,
    pytest.mark.usefixtures("no_short_kernels"),
]


def test_many_tiles_some_of_them_empty(backend, dropout):
    """864 tiles of 128 queries and 432 of 128 keys, for about 132 multiprocessors.

    A persistent block meets full, ragged, padded and wholly hidden tiles in every order.
    """
    generator = np.random.default_rng(0)
    batch, capacity = 72, 270

    def draw(*choices):
        return generator.choice(choices, batch).tolist()

    problem = make(
        backend,
        B=batch,
        T=capacity,
        N=4,
        K=2,
        is_causal=True,
        local_window_size=(140, None),
        query_offset=draw(-300, -130, 0, 0, 0, 37, 200),
        query_seq_lengths=draw(0, 1, 64, 129, 256, 270, 270),
        key_value_seq_lengths=draw(0, 1, 65, 128, 257, 270, 270),
        return_residual=True,
        **dropout,
    )
    check(problem)


def test_long_runs_of_empty_tiles(backend, dropout):
    """A block looks through 32 tiles at a time for empty ones, and is dealt about a hundred."""
    lengths = [0] * 400 + [17, 3] + [0] * 398
    check(make(backend, B=800, T=17, N=16, K=1, D=8, query_seq_lengths=lengths, **dropout))


def test_padded_sequences_in_several_sections(backend, dropout):
    """The keys fill several sections of L2. A forward block skips what pads a whole section."""
    lengths = [130, 0, 1, 100] * 6 + [0] * 32 + [300, 129, 0, 256] + [5] * 12
    padding = {"query_seq_lengths": lengths, "key_value_seq_lengths": [40] * len(lengths)}
    check(make(backend, B=len(lengths), T=300, S=1024, N=2, K=2, D=128, **padding, **dropout))


@cases(
    causal=dict(N=4, is_causal=True), window=dict(N=8, local_window_size=(150, 20)), full=dict(N=8)
)
def test_rounds_of_key_tiles_that_walk_in_both_directions(backend, case, dropout):
    """A section has over 132 tiles of keys. The second round of them rises through the queries."""
    check(make(backend, B=20, T=400, K=4, **case, **dropout))


def test_sections_that_do_not_divide_the_heads(backend, dropout):
    """At D = 128, 99 heads fill a section of the backward pass, and the odd one goes last."""
    check(make(backend, B=29, T=330, S=130, N=8, K=8, is_causal=True, **dropout))


def test_every_block_reaches_the_same_queries_at_once(backend, dropout):
    """Without dropout, the Hopper kernel's blocks race to zero each sum of dQ."""
    problem = make(backend, B=1, T=130, S=17_000, N=2, K=1, **dropout)
    first = check(problem)["query_grad"].astype(np.float32)
    for _ in range(20):  # only the order of the additions may differ
        again = problem.run()["query_grad"].astype(np.float32)
        np.testing.assert_allclose(again, first, rtol=2 * backend.epsilon, atol=1e-6)


@cases(
    one_short_tile_each=dict(B=100, T=20, N=8, K=8),
    long_and_causal=dict(B=3, T=700, N=16, K=16, is_causal=True),
)
def test_many_tiles_none_of_them_empty(backend, case, dropout):
    check(make(backend, **case, **dropout))


def test_lengths_at_the_edges_of_every_size_of_tile(backend, dropout):
    """Tiles have 16 to 128 rows. The window's two sides cross them at every such place too."""
    edges = [size + step for size in (16, 32, 48, 64, 96, 128) for step in (-1, 0, 1)]
    problem = make(
        backend,
        B=len(edges),
        T=130,
        N=2,
        K=1,
        local_window_size=(48, 32),
        query_offset=[-1, 0, 1, 16, -16, 0] * 3,
        query_seq_lengths=edges,
        key_value_seq_lengths=edges[4:] + edges[:4],
        return_residual=True,
        **dropout,
    )
    check(problem)


@pytest.mark.memcheck
@cases(
    arrays_end_inside_a_tile=dict(B=1, T=129, S=191, N=3, K=1),
    lengths_end_inside_a_tile=dict(
        B=4,
        T=131,
        S=257,
        is_causal=True,
        local_window_size=(100, None),
        query_offset=[0, 5, -70, 126],
        query_seq_lengths=[0, 65, 131, 131],
        key_value_seq_lengths=[257, 0, 33, 257],
        return_residual=True,
    ),
)
def test_ragged_edges(backend, case, dropout):
    check(make(backend, **case, **dropout))
