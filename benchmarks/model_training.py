"""One whole training step of a Llama: its cases, its contenders, and their checking and timing."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from concurrent.futures import Executor

import jax
import jax.numpy as jnp
import numpy as np

import jax_gqa
from benchmarks import contenders, measuring, model_checking, timing
from benchmarks.cases import Case
from benchmarks.measuring import Entry
from examples import training, transformer
from examples.llama import Llama, Weights

# Relative. The loss of random weights hardly depends on attention, so a gradient is compared too.
_BOUNDS = {"loss": 1e-3, "gradient": 0.15}
# A schedule so long that the rate stays low, and no number of rounds diverges.
_TOTAL_STEPS = 1_000_000

# A scan would store every elementwise result for the backward pass, at more cost than redoing it.
_keeping_only_products = functools.partial(
    jax.checkpoint, policy=jax.checkpoint_policies.dots_saveable, prevent_cse=False
)


@dataclasses.dataclass(frozen=True)
class StepCase:
    """A step on one sequence of `llama.positions` tokens."""

    name: str
    llama: Llama
    dropout_rate: float = 0.0

    @property
    def tokens_per_call(self) -> int:
        return self.llama.positions

    def draw_tokens(self) -> np.ndarray:
        shape = (1, self.llama.positions + 1)
        return np.random.default_rng(0).integers(self.llama.vocabulary, size=shape, dtype=np.int32)


Builder = Callable[[StepCase], transformer.Attention]


def ours(case: StepCase) -> transformer.Attention:
    return lambda query, key, value, rate, rng: jax_gqa.attention(
        query,
        key,
        value,
        is_causal=True,
        dropout_rate=rate,
        dropout_rng=rng,
        implementation="native",
    )


def cudnn(case: StepCase, builder: Callable = contenders.cudnn) -> transformer.Attention:
    """JAX fixes cuDNN's dropout seed at compile time, so it is spared deriving a key."""
    llama = case.llama
    sizes = (1, llama.positions, llama.heads, llama.kv_heads, llama.head_dim)
    attend = builder(Case(case.name, *sizes, dropout_rate=case.dropout_rate))
    return lambda query, key, value, *_: attend(query, key, value, jnp.int32([llama.positions]))


@dataclasses.dataclass(frozen=True)
class TrainableLlama:
    """The chat example's layers without a cache. Weights are float32 outside this class."""

    case: StepCase
    attention: transformer.Attention

    def initial_weights(self, rng: jax.Array) -> Weights:
        return self.case.llama.random_weights(rng, jnp.float32)

    def loss(self, weights: Weights, tokens: jax.Array, rng: jax.Array) -> jax.Array:
        """The cross-entropy of each next token of [B, T + 1], in nats."""
        llama = self.case.llama
        weights = jax.tree.map(lambda array: array.astype(llama.dtype), weights)
        rotate = functools.partial(
            jax_gqa.apply_rotary, rotary=llama.rotary(), positions=jnp.arange(llama.positions)
        )
        heads_of, finish_layer = map(_keeping_only_products, (llama.heads_of, llama.finish_layer))

        def one_layer(x: jax.Array, each: tuple[Weights, jax.Array]) -> tuple[jax.Array, None]:
            layer, rng = each
            query, key, value = heads_of(layer, x)
            attended = self.attention(
                rotate(query), rotate(key), value, self.case.dropout_rate, rng
            )
            return finish_layer(layer, x, attended), None

        layers = (weights["layers"], jax.random.split(rng, llama.layers))
        x, _ = jax.lax.scan(one_layer, weights["embedding"][tokens[:, :-1]], layers)
        log_probabilities = jax.nn.log_softmax(llama.logits(weights, x))
        return -jnp.take_along_axis(log_probabilities, tokens[:, 1:, None], axis=-1).mean()


def initial_state(case: StepCase) -> training.State:
    return training.initial_state(TrainableLlama(case, ours(case)), jax.random.key(0))


def step(
    builder: Builder, case: StepCase, state: training.State, tokens: jax.Array
) -> tuple[training.State, jax.Array]:
    return training.train_step(TrainableLlama(case, builder(case)), state, tokens, _TOTAL_STEPS)


class StepComparison:
    """Starts compiling in `pool` when constructed. Call `entries` once the pool has finished.

    Matrix products are left untuned, so that all contenders get the same ones, and soon.
    """

    def __init__(self, case: StepCase, builders: Mapping[str, Builder], pool: Executor) -> None:
        self.case = case
        self._tokens = case.draw_tokens()
        self._state: training.State | None = None  # one for all contenders, to save memory
        begin = functools.partial(initial_state, case)
        self._begin = measuring.start_quickly(pool, begin)
        shapes = jax.eval_shape(begin), self._tokens
        # XLA aborts when it records cuDNN's dropout into the command buffer of a loop.
        options = contenders.NO_COMMAND_BUFFERS if case.dropout_rate else None
        self._steps = {
            name: measuring.start_quickly(
                pool, functools.partial(step, builder, case), *shapes, options=options, donate=(0,)
            )
            for name, builder in builders.items()
        }

    def entries(self, rounds: int, clock: timing.Clock) -> dict[str, Entry]:
        # Two dropout masks give different results, so there they need only be finite.
        bounds = {} if self.case.dropout_rate else _BOUNDS
        try:
            return model_checking.compare(self._steps, self._first_step, bounds, rounds, clock)
        finally:
            self._state = None

    def _advance(self, name: str) -> jax.Array:
        """A step that fails has used up its donated state, so the next one begins afresh."""
        state, self._state = self._state or self._begin.result()(), None
        self._state, loss = self._steps[name].result()(state, self._tokens)
        return jax.block_until_ready((self._state, loss))[1]

    def _first_step(self, name: str) -> model_checking.Trial:
        self._state = None
        loss = self._advance(name)
        # Adam's first mean is a multiple of the gradient. The first layer's has passed every other.
        gradient = self._state.mean["layers"]["qkv"][0]
        return functools.partial(self._advance, name), {"loss": loss, "gradient": gradient}
