"""A user's file, and how its bytes are text. Nothing here holds a whole file."""

import bz2
import codecs
import contextlib
import gzip
import io
import logging
import lzma
import re
import zipfile
import zlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from registry.errors import InputError
from registry.inputs.examples import DataFile
from registry.inputs.files import refuse_lfs_pointer

log = logging.getLogger("ortship")

MAX_LINE = 1_000_000  # characters
LAYOUT = re.compile(r"(```\w*|\|[ :]*--[-|: ]*+|sep=.)\s*")  # Markdown's fences and rules, and Excel's separator
_NOT_READ = {
    rb"\xd0\xcf\x11\xe0": "an old Office file. Save it as .xlsx, CSV or plain text",
    rb"(?s)\x28\xb5\x2f\xfd|PK\x03\x04|.{257}ustar( {2}|\0)": "packed. Unpack it first",
    rb"\x80[\x04\x05]\x95": "a pickle, which can run code when it is read. Save it as Parquet or CSV",
    rb"%PDF-|\{\\rtf": "a PDF or RTF document. Save it as plain text",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html|\?xml)": "a web page or XML. Download the raw text file",
}
_UNDECODED = re.compile("[\udc80-\udcff]")  # what "surrogateescape" puts for a byte that does not decode
# Windows saves what looks like the first two as cp1252 and cp932, and plain ASCII can pass for the others.
_LOOKALIKES = ("iso8859-1", "shift_jis_2004", "hz", "utf-7")


class Flags(NamedTuple):
    """The options that describe a file, for messages."""

    encoding: str
    columns: str


INPUT, EVAL = Flags("--encoding", "--column"), Flags("--eval-encoding", "--eval-columns")


@dataclass(frozen=True)
class Source:
    path: Path
    kind: str  # "text", "arrow", "excel" or "folder"
    encoding: str
    columns: str | None  # as the user chose them
    known: Collection[str]  # the names that mark a row as the header
    flags: Flags

    @property
    def suffix(self) -> str:
        """That of the content, so ".csv" for "rows.csv.gz"."""
        return Path(re.sub(r"\.(gz|bz2|xz|zip)$", "", self.path.name.lower())).suffix

    def lines(self, longest: int = MAX_LINE) -> Iterator[str]:
        """Each line with a "\\n", whatever ended it, and without the marks that other programs leave."""
        if self.kind != "text":
            raise InputError(f"{self.path} is no plain text, and has no lines. Name one of its columns.")
        try:
            with unpacked(self.path) as raw, io.TextIOWrapper(raw, self.encoding, "surrogateescape") as stream:
                for at, line in enumerate(iter(lambda: stream.readline(longest + 1), ""), 1):
                    if len(line) > longest:
                        raise InputError(f"Line {at} of {self.path} is over the limit of {longest:,} characters.")
                    if not line.isascii() and _UNDECODED.search(line):
                        raise UnicodeError(f"line {at}")
                    yield line.lstrip("\ufeff").replace("\0", "").rstrip("\x1a")
        except UnicodeError as error:
            raise InputError(
                f"{self.path} is not valid {self.encoding} ({getattr(error, 'reason', error)}). It is cut short, or "
                f"has another encoding. Save it as UTF-8, or name its encoding with {self.flags.encoding}."
            ) from None

    def content(self, longest: int = MAX_LINE) -> Iterator[str]:
        """The lines of a structured file, with blank ones for those that only lay it out."""
        return ("\n" if LAYOUT.fullmatch(line) else line for line in self.lines(longest))


def open_source(given: DataFile, known: Collection[str] = (), flags: Flags = INPUT) -> Source:
    path, encoding = Path(given.path).expanduser(), given.encoding and _codec_name(given.encoding)
    if path.is_dir():
        kind = "folder"
    elif not path.is_file():
        what = "is not a regular file" if path.exists() else "does not exist"
        raise InputError(f"{path} {what}. Give the path of a text file.")
    elif path.suffix.lower() in (".xlsx", ".xlsm") and zipfile.is_zipfile(path):
        kind = "excel"
    else:
        with unpacked(path) as stream:
            start = stream.read(2**16)
        kind = "arrow" if re.match(rb"PAR1\x15|ARROW1\x00|\xff\xff\xff\xff", start) else "text"
        refuse_lfs_pointer(path)
        for mark, what in _NOT_READ.items():
            if re.match(mark, start):
                raise InputError(f"{path} is {what}.")
        if kind == "text":
            encoding = encoding or _detect(path, start, flags.encoding)
    return Source(path, kind, encoding or "utf-8", given.columns, known, flags)


@contextlib.contextmanager
def unpacked(path: Path) -> Iterator[Any]:
    openers: dict[bytes, Any] = {rb"\x1f\x8b": gzip.open, rb"BZh\d1AY": bz2.open, rb"\xfd7zXZ": lzma.open}
    openers |= {rb"PK\x03\x04": _only_member, b"": lambda stream: stream}
    try:
        with path.open("rb") as raw:
            opener = next(opener for mark, opener in openers.items() if re.match(mark, raw.peek()))
            with opener(raw) as stream:
                yield stream
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, NotImplementedError) as error:
        raise InputError(f"{path} cannot be read ({error}). If it is damaged or cut short, copy it again.") from None


def _only_member(raw: Any) -> Any:
    archive = zipfile.ZipFile(raw)
    members = [one for one in archive.infolist() if not one.is_dir() and not one.filename.startswith("__MACOSX")]
    if len(members) != 1 or members[0].flag_bits & 1:  # That bit means encrypted.
        raise InputError(f"{raw.name} is a zip archive or an Office file. Unpack it, or save it as .xlsx or CSV.")
    return archive.open(members[0])


def _codec_name(encoding: str) -> str:
    try:
        "a".encode(encoding)
        return codecs.lookup(encoding).name
    except (LookupError, ValueError):
        raise InputError(f"{encoding!r} is not an encoding. Try utf-8, utf-16, cp932 or cp1252.") from None


def _detect(path: Path, start: bytes, option: str) -> str:
    import chardet  # slow to import

    if b"\0" not in start and not start.isascii():
        text = start.decode("utf-8", "surrogateescape")
        if 2 * len(_UNDECODED.findall(text)) < sum(not character.isascii() for character in text):
            return "utf-8"  # For one damaged byte, chardet would garble every line with a code page.
        start = b"\n".join(line for line in start.splitlines() if not line.isascii())  # ASCII lines mislead it.
    guesses = chardet.detect_all(start, ignore_threshold=True, compat_names=False, exclude_encodings=_LOOKALIKES)
    # A few accents fit many code pages about as well, and most such files come from Windows.
    encoding = max(guesses, key=lambda one: one["confidence"] * (1.4 if one["encoding"] == "cp1252" else 1))["encoding"]
    if encoding is None:
        raise InputError(f"{path} is binary data, not text. If it is text, save it as UTF-8 or pass {option}.")
    if encoding == "ascii":
        return "utf-8"
    log.info("Reading %s as %s; %s names another encoding.", path.name, encoding, option)
    return encoding
