"""Random chains of layers with shortcuts, against onnxruntime. They reach the passes in unplanned orders.

PYTHONPATH=tests python -m models.random_networks FIRST_SEED STOP_SEED
"""

import random
import sys

import numpy as np

import kscript as ks
from models.networks import assert_matches, network, reference

CHANNELS = (1, 3, 8, 16, 20, 32, 48, 70, 128)


class Chain:
    """Each layer is a method that adds nodes after `last`, whose shape is `shape`."""

    def __init__(self, seed):
        self.random, self.lines, self.weights = random.Random(seed), [], {}
        pick = self.random.choice
        shape = (pick((1, 1, 2)), pick(CHANNELS), *(pick((4, 7, 10, 19)) for _ in range(pick((1, 2, 2, 2)))))
        self.image = np.random.default_rng(seed).standard_normal(shape, np.float32)
        self.last, self.shapes = "x", {"x": shape}

    shape = property(lambda self: self.shapes[self.last])
    rank = property(lambda self: len(self.shape) - 2)

    def model(self, *outputs):
        text = f"(float{list(self.image.shape)} x) => ({', '.join(outputs)}) {{ {' '.join(self.lines)} }}"
        return network(text, 19, **self.weights)

    def add(self, operator, *operands, **attributes):
        """An operand is a name, the shape of a random weight, or a constant."""
        names = [self.last]
        for operand in operands:
            names.append(operand if isinstance(operand, str) else f"w{len(self.weights)}")
            self.weights |= {} if isinstance(operand, str) else {names[-1]: operand}
        settings = ", ".join(f"{name} = {value!r}".replace("'", '"') for name, value in attributes.items())
        self.last = f"v{len(self.lines)}"
        self.lines.append(f"{self.last} = {operator} {f'<{settings}>' if settings else ''} ({', '.join(names)})")
        self.shapes[self.last] = reference(self.model(self.last), x=self.image)[0].shape

    def window(self):
        size = min(self.random.choice((1, 2, 3, 3, 3)), *self.shape[2:])
        pads = [self.random.choice((size // 2, size // 2, 0)) for _ in range(2 * self.rank)]
        return {
            "kernel_shape": [size] * self.rank,
            "pads": pads,
            "strides": [self.random.choice((1, 1, 1, 2))] * self.rank,
        }

    def conv(self):
        channels, window = self.shape[1], self.window()
        groups = self.random.choice([n for n in (1, 1, 1, 2, 4, channels) if channels % n == 0])
        outputs = self.random.choice((channels, groups * -(-self.random.choice(CHANNELS) // groups)))
        bias = [(outputs,)] * self.random.getrandbits(1)
        self.add("Conv", (outputs, channels // groups, *window["kernel_shape"]), *bias, group=groups, **window)

    def conv_transpose(self):
        self.add(
            "ConvTranspose", (self.shape[1], self.random.choice(CHANNELS), *[2] * self.rank), strides=[2] * self.rank
        )

    def pool(self):
        self.add(self.random.choice(("MaxPool", "AveragePool")), **self.window())

    def normalize(self):
        operator, count = self.random.choice((("BatchNormalization", 4), ("Softmax", 0)))
        self.add(operator, *[self.shape[1:2]] * count, **({} if count else {"axis": self.random.choice((1, -1))}))

    def activate(self):
        self.add(self.random.choice(("Relu", "Tanh", "HardSwish")))

    def scale(self):
        shape = [self.random.choice((1, size)) for size in self.shape][self.random.randint(0, 2) :]
        self.add(self.random.choice(("Add", "Mul")), tuple(shape))

    def join(self):
        other = self.random.choice([name for name, shape in self.shapes.items() if shape == self.shape])
        if self.random.random() < 0.6:
            self.add("Add", other)
        else:
            self.add("Concat", other, axis=self.random.choice((1, -1)))

    def gate(self):
        source = self.last
        self.add("ReduceMean", self.random.sample(range(len(self.shape)), 2))
        self.add("Mul", source)

    def pad(self):
        self.add("Pad", [self.random.randint(0, 1) * (n % len(self.shape) > 1) for n in range(2 * len(self.shape))])

    def resize(self):
        self.add("Resize", "", np.float32([1, 1, *[2] * self.rank]), mode=self.random.choice(("nearest", "linear")))

    def move(self):
        if self.random.getrandbits(1):
            self.add("Transpose", perm=[0, *self.random.sample(range(1, len(self.shape)), len(self.shape) - 1)])
        else:
            self.add("Reshape", [0, 0, -1, *[1] * self.random.getrandbits(1)])

    def shuffle(self):
        shape = self.shape
        self.add("Reshape", [shape[0], 1 if shape[1] % 4 else 4, -1, *shape[2:]])
        self.add("Transpose", perm=[0, 2, 1, *range(3, len(self.shape))])
        self.add("Reshape", list(shape))

    def project(self):
        self.add("MatMul", (self.shape[-1], self.random.choice((5, 40, 64))))


LAYERS = [Chain.conv] * 6 + [Chain.join, Chain.scale] * 2
LAYERS += [Chain.conv_transpose, Chain.pool, Chain.normalize, Chain.activate, Chain.gate]
LAYERS += [Chain.pad, Chain.resize, Chain.move, Chain.shuffle, Chain.project]


def check(seed):
    chain = Chain(seed)
    while len(chain.lines) < 6 and np.prod(chain.shape) < 100_000:
        chain.random.choice(LAYERS)(chain)
    model = chain.model(*dict.fromkeys([chain.last, chain.random.choice([*list(chain.shapes)[1:], *[chain.last] * 9])]))
    try:
        assert_matches(ks.build(ks.from_onnx(model))(chain.image), reference(model, x=chain.image))
    except Exception as error:
        error.add_note("\n".join([f"seed {seed}, shapes {chain.shapes}", *chain.lines]))
        raise


if __name__ == "__main__":
    for seed in range(*map(int, sys.argv[1:])):
        check(seed)
