"""Sizes drawn at random, so that nothing is tuned to the sizes that it is timed at."""

import itertools
import math
import random

MEGABYTE = 1 << 20
# For each style: the range of the arguments' total bytes.
STYLES = {
    "prime": (MEGABYTE / 8, 16 * MEGABYTE),
    "tiny": (256, 8192),
    "skinny": (MEGABYTE / 8, 16 * MEGABYTE),
    "power of two": (MEGABYTE / 8, 16 * MEGABYTE),
    "past the cache": (80 * MEGABYTE, 160 * MEGABYTE),
}


def _prime_up_to(limit):
    return next((n for n in range(limit, 1, -1) if all(n % factor for factor in range(2, math.isqrt(n) + 1))), 1)


def draw(case, seed):
    """The typical sizes, each raised to a power of its own, as large as the style and the case's work limit allow."""
    rng = random.Random(f"{case.name} {seed}")
    style = rng.choice(list(STYLES))
    most_bytes = math.exp(rng.uniform(*map(math.log, STYLES[style])))
    weights = {name: math.log(size) * rng.uniform(0.7, 1.3) for name, size in case.sizes.items()}
    thin = {rng.choice(list(weights)): rng.randint(1, 4)} if style == "skinny" and len(weights) > 1 else {}

    def scaled(step):
        return case.at(**{name: round(math.exp(weight * step / 200)) for name, weight in weights.items()} | thin)

    def fits(workload):
        return workload.bytes <= most_bytes and workload.work <= case.most_work

    sizes = scaled(next(step for step in itertools.count() if not fits(scaled(step + 1)))).sizes
    if style == "prime":
        sizes = {name: _prime_up_to(size) for name, size in sizes.items()}
    elif style == "power of two":
        sizes = {name: 1 << size.bit_length() - 1 for name, size in sizes.items()}
    return case.at(**sizes)
