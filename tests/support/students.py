"""Student checkpoints with reproducible random weights."""

import numpy as np
import torch

from flows.student.model import Sizes, Student

TINY = Sizes(dim=32, depth=1, heads=2, dim_head=8, ff_dim=64)


def random_state(sizes=TINY, seed=0):
    """Each layer's weight and then its bias, in sorted order, from NumPy's frozen legacy stream."""
    state = Student(sizes).state_dict()
    random = np.random.RandomState(seed)
    for layer in sorted(key.removesuffix(".weight") for key in state if key.endswith(".weight")):
        shape = state[f"{layer}.weight"].shape
        state[f"{layer}.weight"] = torch.tensor(random.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))).float()
        state[f"{layer}.bias"] = torch.tensor(0.1 * random.standard_normal(shape[0])).float()
    return state


def conditioning(frames, seed=0):
    random = np.random.default_rng(seed)
    shapes = {"mu": (1, 80, frames), "spks": (1, 80), "cond": (1, 80, frames)}
    return {name: random.standard_normal(shape, dtype=np.float32) for name, shape in shapes.items()}
