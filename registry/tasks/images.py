"""From a picture as people have it to the pixels that a model takes, with Pillow alone."""

from __future__ import annotations

import base64
import contextlib
import io
import math
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field

from registry.bundle.record import Record
from registry.errors import InputError, MissingExtraError, RegistryError
from registry.tasks.batching import TOKEN_BUDGET
from registry.tasks.http import TooLargeError
from registry.tensors import Array

MOST_BYTES = 64 * 2**20
MOST_PIXELS = 64_000_000
DECODING_BYTES = 512 * 2**20  # of memory, for all the large pictures that a process decodes at once
_SHARE = 32 * 2**20  # a picture that takes no more than this never waits for memory
MOST_ASPECT_RATIO = 200  # a thinner strip would be enlarged to an enormous one
IMAGE_TOKENS = TOKEN_BUDGET  # what one image counts in a batch's budget
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")  # Pillow hands some others to programs
_ORIENTATION, _BITS, _PHOTOMETRIC, _SAMPLE_FORMAT = 274, 258, 262, 339  # tags of EXIF and TIFF
_UPRIGHT = {2: 0, 3: 3, 4: 1, 5: 5, 6: 4, 7: 6, 8: 2}  # for each orientation, Pillow's number of the transposition


class Geometry(Record):
    """Resize to `resize_to`, or so that the shorter side is `shortest_edge`; then keep the middle `size`."""

    size: tuple[int, int]  # height and width
    resize_to: tuple[int, int] | None = None
    shortest_edge: int | None = Field(None, ge=1, le=8192)
    resample: int = Field(ge=0, le=5)  # Pillow's number of the filter


class _DecodingMemory:
    """A tiny file can hold a huge picture, so threads take turns at those."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._turn, self._shares = threading.Lock(), threading.Semaphore(DECODING_BYTES // _SHARE)

    @contextlib.contextmanager
    def reserved(self, size: int) -> Iterator[None]:
        with contextlib.ExitStack() as taken:
            if size > _SHARE:
                with self._turn:  # two threads that each held a part would wait for each other
                    for _ in range(math.ceil(size / _SHARE)):
                        taken.enter_context(self._shares)
            yield


_memory = _DecodingMemory()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_memory.reset)


def pillow() -> Any:
    """The package `PIL`, with its module `Image`."""
    try:
        import PIL.Image
    except ModuleNotFoundError:
        raise MissingExtraError("Pillow", "vision") from None
    return PIL


def from_base64(text: Any, index: int, kind: str = "Image") -> bytes:
    """The bytes of a file that came as JSON. A string from outside is never taken for a path or a URL."""
    try:
        encoded = text.partition(",")[2] if text.startswith("data:") else text
        return base64.b64decode("".join(encoded.split()), validate=True)
    except (AttributeError, TypeError, ValueError):
        raise InputError(
            f"{kind} {index} is not base64. Send the file's bytes in base64, not a path or a URL."
        ) from None


def files_in(column: Any, kind: str = "Image") -> list[Any]:
    """MLflow decodes the base64 of some request forms, and passes that of others on as bytes."""
    files = []
    for index, cell in enumerate(column):
        is_file = isinstance(cell, bytes | bytearray) and not cell.isascii()
        files.append(cell if is_file else from_base64(cell if isinstance(cell, str) else cell.decode(), index, kind))
    return files


def to_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def read_pixels(item: Any, name: str, geometry: Geometry) -> Array:
    """`to_pixels` of `open_image`, within the memory that all threads share for decoding."""
    with contextlib.ExitStack() as reservations:
        return to_pixels(open_image(item, name, reservations), geometry)


def open_image(item: Any, name: str, reservations: contextlib.ExitStack | None = None) -> Any:
    """A path, bytes, a PIL image or an array as an upright RGB image. Any alpha is dropped, as transformers does.

    With `reservations`, it waits for the memory that a file takes to decode, and holds that until they close.
    """
    pil = pillow()
    if isinstance(item, str | os.PathLike):
        name = f"{name} ({str(item)[:200]})"
        item = _read_file(Path(item), name)
    with _decoding(name):
        if isinstance(item, bytes | bytearray | memoryview):
            if len(item) > MOST_BYTES:
                raise InputError(f"{name} is over the limit of {MOST_BYTES // 2**20} MiB. Save it smaller.")
            pil.Image.init()
            item = pil.Image.open(io.BytesIO(item), formats=[kind for kind in FORMATS if kind in pil.Image.OPEN])
            size = _bytes_to_decode(item, name)
            if reservations is not None:
                reservations.enter_context(_memory.reserved(size))
        elif isinstance(item, np.ndarray):
            item = pil.Image.fromarray(_channels_last(item, name))
        elif not isinstance(item, pil.Image.Image):
            raise InputError(f"{name} is a {type(item).__name__}. Give a path, bytes, a PIL image or a uint8 array.")
        _check_size(item.width, item.height, name)
        item.load()
        turn = None
        with contextlib.suppress(Exception):  # metadata that cannot be read leaves the pixels sound
            turn = _UPRIGHT.get(item.getexif().get(_ORIENTATION))
        if item.mode.startswith(("I", "F")):  # Pillow would clip these at 255
            item = pil.Image.fromarray(_eight_bit_grey(item))
        if turn is not None:
            item = item.transpose(turn)
        return item if item.mode == "RGB" else item.convert("RGB")


def to_pixels(image: Any, geometry: Geometry) -> Array:
    """uint8 `[height, width, 3]`. Where the resized image is too small, black fills the rest."""
    if geometry.shortest_edge:
        short, long = sorted(image.size)
        sides = geometry.shortest_edge, int(geometry.shortest_edge * long / short)
        image = image.resize(sides if image.width <= image.height else sides[::-1], geometry.resample)
    elif geometry.resize_to:
        image = image.resize(geometry.resize_to[::-1], geometry.resample)
    height, width = geometry.size
    top, left = (image.height - height) // 2, (image.width - width) // 2
    return np.asarray(image.crop((left, top, left + width, top + height)))


def _eight_bit_grey(image: Any) -> Array:
    """Scale a grey image of 16 or 32 bits, or of floats."""
    values, tags = np.asarray(image), getattr(image, "tag_v2", {})
    if image.mode == "I" and image.format == "TIFF" and tags.get(_SAMPLE_FORMAT, (1,)) == (1,):
        values = values.view(np.uint32)  # Pillow reads unsigned values as signed
    values = np.nan_to_num(values.astype(np.float32), copy=False, posinf=0, neginf=0)
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM"):
        black, white = 0.0, 2 ** tags.get(_BITS, (16,))[0] - 1
    else:
        black, white = _grey_range(float(values.min()), float(values.max()), floats=image.mode == "F")
    values -= black
    values *= 255 / (white - black)
    grey = values.clip(0, 255, out=values).round(out=values).astype(np.uint8)
    return 255 - grey if tags.get(_PHOTOMETRIC) == 0 else grey  # there, zero is white


def _grey_range(low: float, high: float, *, floats: bool) -> tuple[float, float]:
    """Black and white where the format does not say: the smallest usual range that holds the values, or their own."""
    slack = 0.1 if floats else 0  # filters overshoot a little
    for white in (1, 255, 65535) if floats else (255, 65535):
        if -slack * high <= low and high <= (1 + slack) * white:
            return 0, white
    return min(low, 0), max(high, 0)


def _read_file(path: Path, name: str) -> bytes:
    try:
        if not path.expanduser().is_file():
            raise InputError(f"{name} is not a file. A string is a local path; pass anything else as bytes.")
        with path.expanduser().open("rb") as stream:
            return stream.read(min(os.fstat(stream.fileno()).st_size, MOST_BYTES) + 1)
    except (OSError, RuntimeError) as error:
        raise InputError(f"{name} cannot be read: {getattr(error, 'strerror', error)}.") from None


def _channels_last(array: Array, name: str) -> Array:
    if array.ndim == 3 and array.shape[2] not in (1, 3, 4):
        array = np.moveaxis(array, 0, 2)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[:, :, 0]
    if array.dtype != np.uint8 or array.ndim < 2 or array.shape[2:] not in ((), (3,), (4,)):
        raise InputError(
            f"{name} is an array of {array.dtype} that is no picture. Give uint8 from 0 to 255, "
            "as [height, width] or with 1, 3 or 4 channels."
        )
    return array


def _bytes_to_decode(image: Any, name: str) -> int:
    """Pillow holds four bytes for a pixel, and as many in a copy. Some decoders hold whole frames of their own."""
    _check_size(image.width, image.height, name)
    if image.format in ("WEBP", "AVIF") or image.mode.startswith(("I", "F")):
        per_pixel = 16
    elif image.format == "TIFF" or image.mode == "CMYK" or image.info.get("progressive"):
        per_pixel = 12
    else:
        per_pixel = 8
    size: int = per_pixel * image.width * image.height
    if size > DECODING_BYTES:
        raise TooLargeError(
            f"{name} is {image.width} by {image.height}, over the limit of {DECODING_BYTES // per_pixel:,} pixels for "
            f"this kind of {image.format}. Scale it down."
        )
    return size


def _check_size(width: int, height: int, name: str) -> None:
    if width * height > MOST_PIXELS:
        raise InputError(f"{name} is {width} by {height}, over the limit of {MOST_PIXELS:,} pixels. Scale it down.")
    if not min(width, height) or max(width, height) > MOST_ASPECT_RATIO * min(width, height):
        raise InputError(f"{name} is {width} by {height}; one side may be at most {MOST_ASPECT_RATIO} times the other.")


@contextlib.contextmanager
def _decoding(name: str) -> Iterator[None]:
    module = pillow().Image
    try:
        yield
    except (RegistryError, MemoryError):
        raise
    except module.DecompressionBombError:
        raise InputError(f"{name} is over the limit of {MOST_PIXELS:,} pixels. Scale it down.") from None
    except module.UnidentifiedImageError:
        raise InputError(f"{name} is not an image in a format that is read: {', '.join(FORMATS)}.") from None
    except Exception as error:  # each of Pillow's decoders raises kinds of its own
        raise InputError(f"{name} is damaged: {str(error)[:200]}. Save or copy it again.") from None
