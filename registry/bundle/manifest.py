"""The manifest: what a bundle holds. Plain data, no I/O.

Users store these documents. Within one format a field may be added with a default, but never renamed, removed or
given another meaning; readers ignore fields they do not know.
"""

import json
import posixpath
import re
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, ValidationError, model_validator

from registry.bundle import upgrade
from registry.bundle.coverage import Coverage
from registry.bundle.evidence import Candidate, Evidence, Tolerance, VariantStatus
from registry.bundle.record import Record
from registry.bundle.signature import Axis, Signature, joined
from registry.errors import BundleError

FORMAT = 3
MANIFEST_NAME = "manifest.json"
MAX_MANIFEST_BYTES = 4 * 2**20
MAIN = "main"  # the name of a graph that was given none
GRAPH_NAME = r"^[A-Za-z][A-Za-z0-9_-]{0,63}$"

_PATH_PART = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.+-]{0,127}")


def check_bundle_path(path: str) -> str:
    """Accept only plain relative paths, which mean the same on every operating system."""
    parts = path.split("/")
    if len(parts) > 8 or not all(_PATH_PART.fullmatch(part) for part in parts):
        raise ValueError(f"{path[:200]!r} is not a plain path inside the bundle")
    return path


BundlePath = Annotated[str, AfterValidator(check_bundle_path)]
Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class File(Record):
    path: BundlePath
    size: int = Field(ge=0)
    sha256: Sha256


class EngineNeeds(Record):
    runtime: str  # such as "tensorrt-rtx"
    version: str
    architectures: tuple[int, ...] = ()
    profile: dict[str, Axis] = {}
    plugins: tuple[str, ...] = ()
    system: str = ""
    version_compatible: bool = False
    hardware_compatible: bool = False


class Part(Record):
    """One graph of a variant."""

    model: BundlePath | None = None  # the file that ONNX Runtime opens; None where the build failed
    tolerance: Tolerance = Tolerance()
    settings: dict[str, Any] = {}  # how it was built; for people, never acted on
    session_config: dict[str, str] = {}  # session settings that it was measured with
    candidates: tuple[Candidate, ...] = ()
    needs: EngineNeeds | None = None
    coverage: Coverage | None = None
    only_values: dict[str, tuple[float, ...]] = {}  # by input, where a table has taken the place of a computation
    slower_on: str = ""  # a kind of CPU on which it is estimated to be slower than fp32; it is then not preferred
    packs_tokens: bool = False  # its dense layers skip padding, so rows of unlike length may share a call


class Variant(Record):
    """Kinds, precisions and runtimes are plain strings, so that a reader can pass over one that it does not know."""

    parent: str | None
    kind: str  # "checkpoint", "onnx" or "engine"
    precision: str
    status: VariantStatus
    reason: str = ""  # why it has not passed, or why it is not preferred
    files: tuple[File, ...] = ()
    parts: dict[str, Part] = {}  # by graph; a part that it took from its parent names the parent's files
    tolerance: Tolerance = Tolerance()  # on its answers
    task_options: dict[str, Any] = {}  # over the manifest's; it was measured with them, and is served with them
    evidence: tuple[Evidence, ...] = ()
    own_outputs: BundlePath | None = None  # its outputs on the golden samples, where it is held to those
    oldest_runtime: str | None = None  # the first release of ONNX Runtime that opens it, such as "1.18"

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            """Where there is one graph, its part's fields can be read from the variant."""
            if name in Part.__pydantic_fields__ and len(self.parts) <= 1:
                return getattr(next(iter(self.parts.values()), Part()), name)
            return super().__getattr__(name)

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files if file.path != self.own_outputs)

    @property
    def is_built(self) -> bool:
        """Whether ONNX Runtime has a file to open for every graph."""
        return bool(self.parts) and all(part.model for part in self.parts.values())

    @property
    def engine(self) -> EngineNeeds | None:
        """What its engines need of a host. They differ only in their profiles."""
        return next((part.needs for part in self.parts.values() if part.needs), None)

    def files_of(self, graph: str) -> tuple[File, ...]:
        model = self.parts.get(graph, Part()).model
        if model is None:
            return ()
        beside = [file for file in self.files if posixpath.dirname(file.path) == posixpath.dirname(model)]
        return tuple(file for file in beside if file.path != self.own_outputs)

    def is_batch_dependent(self, graph: str) -> bool:
        return any(item.of_graph(graph).batch_dependent for item in self.evidence)

    def evidence_on(self, provider: str) -> Evidence | None:
        """The latest evidence on a provider."""
        return next((item for item in reversed(self.evidence) if item.provider == provider), None)


class Source(Record):
    """Where the weights came from. `name` is a file name or a hub id, never a local path."""

    kind: Literal["checkpoint", "pretrained", "module", "onnx", "demo"]
    name: str
    sha256: Sha256 | None = None
    step: int | None = None
    weights: str | None = None  # which entry of the checkpoint, such as "ema"
    revision: str | None = None
    run_id: str | None = None  # the MLflow run that trained it


class Text(Record):
    """How text becomes the model's inputs. The tokenizer's files are among the bundle's assets."""

    tokenizer: str = "tokenizers"
    max_length: int = Field(ge=1)
    pad_id: int = 0
    lower_case: bool = False
    prompts: dict[str, str] = {}
    default_prompt: str | None = None
    options: dict[str, Any] = {}  # particular to the kind of tokenizer


class GoldenFile(Record):
    file: File
    shape: str = ""
    replay: bool = False  # replayed at every load
    texts: tuple[str, ...] = ()  # one for each row, where the inputs came from text
    kind: str = ""  # such as "short texts"; the samples of a kind are also judged on their own

    @property
    def sizes(self) -> dict[str, int]:
        return {axis: int(size) for axis, size in re.findall(r"(\S+)=([0-9]{1,18})", self.shape[:2000])}


class Graph(Record):
    signature: Signature
    golden: tuple[GoldenFile, ...] = ()


class Manifest(Record):
    format: int = FORMAT
    created_at: str
    created_by: str  # the release of ortship
    source: Source
    task: str = "tensors"  # an entry of the task table
    task_options: dict[str, Any] = {}  # read by that task alone
    text: Text | None = None
    graphs: dict[Annotated[str, Field(pattern=GRAPH_NAME)], Graph] = Field(min_length=1)
    cases: tuple[GoldenFile, ...] = ()  # whole answers, where one takes several calls
    variants: dict[str, Variant]
    preference: dict[str, tuple[str, ...]]  # kind of device ("cpu", "gpu", "tensorrt") -> variants, best first
    assets: tuple[File, ...] = ()  # needed beside any variant: the tokenizer and the config
    metric_data: str | None = None  # identifies the data behind the task metrics; equal means comparable
    notes: tuple[str, ...] = ()

    @property
    def passed(self) -> bool:
        return self.variants["onnx"].status == "passed"

    @property
    def signature(self) -> Signature:
        return joined({name: graph.signature for name, graph in self.graphs.items()})

    @property
    def golden(self) -> tuple[GoldenFile, ...]:
        """The golden samples of every graph."""
        return tuple(entry for graph in self.graphs.values() for entry in graph.golden)

    @property
    def golden_files(self) -> tuple[File, ...]:
        return tuple(dict.fromkeys(entry.file for entry in (*self.golden, *self.cases)))

    @property
    def files(self) -> tuple[File, ...]:
        of_variants = dict.fromkeys(file for variant in self.variants.values() for file in variant.files)
        return (*of_variants, *self.golden_files, *self.assets)

    def prefix(self, graph: str, separator: str) -> str:
        """What tells one graph's files, figures and messages from the others'. The only graph needs nothing."""
        return f"{graph}{separator}" if len(self.graphs) > 1 else ""

    @model_validator(mode="after")
    def _check_links(self) -> Self:
        if "onnx" not in self.variants:
            raise ValueError("it has no onnx variant")
        for name, variant in self.variants.items():
            if variant.parent is not None and variant.parent not in self.variants:
                raise ValueError(f"the parent of {name!r} is missing")
            needs_parts = variant.parts or (name == "onnx" and self.passed)
            if needs_parts and variant.parts.keys() != self.graphs.keys():
                raise ValueError(f"the parts of {name!r} are not its graphs")
            listed = {None, *(file.path for file in variant.files)}
            if any(part.model not in listed for part in variant.parts.values()):
                raise ValueError(f"the model of {name!r} is not among its files")
            if variant.own_outputs not in listed:
                raise ValueError(f"the outputs of {name!r} are not among its files")
        if unknown := set().union(*self.preference.values()) - self.variants.keys():
            raise ValueError(f"it prefers variants that it lacks: {sorted(unknown)}")
        paths = [file.path.lower() for file in self.files]
        if len(set(paths)) != len(paths):
            raise ValueError("it lists a file twice")
        return self

    def to_bytes(self) -> bytes:
        return self.model_dump_json(indent=1).encode()

    def to_json(self) -> dict[str, Any]:
        """For a command's JSON. Where there is one graph, its fields also stand in the version and the variants."""
        document = self.model_dump(mode="json")
        if len(self.graphs) == 1:
            [graph] = self.graphs
            document |= document["graphs"][graph]
            for variant in document["variants"].values():
                variant.update(variant["parts"].get(graph) or Part().model_dump(mode="json", exclude={"tolerance"}))
        return document


def parse_manifest(data: bytes) -> Manifest:
    if len(data) > MAX_MANIFEST_BYTES:
        raise BundleError(f"{MANIFEST_NAME} is over the limit of {MAX_MANIFEST_BYTES // 2**20} MiB. Export again.")
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise BundleError(f"{MANIFEST_NAME} is not valid JSON ({error}). Export again.") from None
    found = document.get("format") if isinstance(document, dict) else None
    if type(found) is not int or found < 1:
        raise BundleError(f"{MANIFEST_NAME} has no format number, so this is not an ortship bundle.")
    if found > FORMAT:
        raise BundleError(f"The bundle has format {found} and this release reads up to {FORMAT}. Upgrade ortship.")
    try:
        return Manifest.model_validate(document if found == FORMAT else upgrade.manifest(document))
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(str(part) for part in first["loc"])[:200] or "the top level"
        raise BundleError(f"{MANIFEST_NAME} is malformed at {place}: {first['msg']}. Export again.") from None
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise BundleError(f"{MANIFEST_NAME} is malformed ({error!r:.200}). Export again.") from None
