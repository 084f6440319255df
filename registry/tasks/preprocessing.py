"""Golden samples for the preprocessing: a few raw items, and the tensors that the original library made of them."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from registry.errors import BundleError
from registry.tasks.runner import Runner
from registry.tasks.task import Preprocessing
from registry.tensors import Feeds

ITEMS_FILE = "preprocessing/items.json"
TENSORS_FILE = "preprocessing/tensors.safetensors"  # under the keys "INDEX.INPUT"


def preprocessing_files(items: Sequence[Any], feeds: Sequence[Feeds]) -> dict[str, bytes]:
    tensors = {}
    for index, arrays in enumerate(feeds):
        for name, array in arrays.items():
            tensors[f"{index}.{name}"] = np.ascontiguousarray(array)
    return {ITEMS_FILE: json.dumps(list(items)).encode(), TENSORS_FILE: save(tensors)}


def replay_preprocessing(preprocessing: Preprocessing, runner: Runner, root: Path) -> None:
    try:
        items, expected = list(json.loads((root / ITEMS_FILE).read_bytes())), load_file(root / TENSORS_FILE)
    except (OSError, SafetensorError, TypeError, ValueError) as error:
        raise BundleError(f"The golden samples of the preprocessing cannot be read ({error}). Export again.") from None
    for index, item in enumerate(items):
        for name, got in preprocessing.feeds(runner, item).items():
            want = expected.get(f"{index}.{name}")
            if want is None or want.shape != got.shape or np.abs(want - got.astype(float)).max() > preprocessing.slack:
                raise BundleError(
                    f"This host makes another {name} of item {index} in {ITEMS_FILE} than the export did. "
                    "Install the versions that the bundle's requirements.txt names, or export again."
                )
