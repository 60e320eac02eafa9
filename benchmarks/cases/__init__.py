"""The list of cases, by group."""

from benchmarks.cases import (
    contention,
    decoding,
    float8,
    layers,
    models,
    patterns,
    serving,
    shapes,
    training,
)

# They run in this order. CUPTI stays attached once it has started, so whatever goes by the wall
# clock, `autotune` included, comes first.
GROUPS = {
    "model": models.CASES,
    "contention": contention.CASES,
    "matmul": layers.MATMUL_CASES,
    "training": training.CASES,
    "shapes": shapes.CASES,
    "plain": shapes.PLAIN_CASES,
    "jvp": shapes.FORWARD_MODE_CASES,
    "float8": float8.CASES,
    "patterns": patterns.CASES,
    "decoding": decoding.CASES,
    "serving": serving.CASES,
    "norms": layers.NORM_CASES,
    "sweep": shapes.SWEEP_CASES,
}
CASES = {name: case for group in GROUPS.values() for name, case in group.items()}
