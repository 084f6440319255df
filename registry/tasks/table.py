"""The task table."""

from registry.bundle.manifest import Manifest
from registry.errors import BundleError
from registry.tasks import answer, classify, classify_image, embed, embed_image, generate, rerank, tag, tensors
from registry.tasks.flow import task as flow
from registry.tasks.task import Pyfunc, Task
from registry.tasks.transcribe import task as transcribe

TASKS: dict[str, Task] = {
    "tensors": tensors.TASK,
    "embed": embed.TASK,
    "rerank": rerank.TASK,
    "classify": classify.TASK,
    "tag": tag.TASK,
    "answer": answer.TASK,
    "classify-image": classify_image.TASK,
    "embed-image": embed_image.TASK,
    "transcribe": transcribe.TASK,
    "generate": generate.TASK,
    "flow": flow.TASK,
}


def task_of(manifest: Manifest) -> Task:
    if manifest.task not in TASKS:
        raise BundleError(f"This release does not know the task {manifest.task[:80]!r}. Upgrade ortship.")
    return TASKS[manifest.task]


def task_or_tensors(manifest: Manifest) -> Task:
    """The graphs of a task that this release does not know still run, and are judged by their bare outputs."""
    return TASKS.get(manifest.task, tensors.TASK)


def pyfunc_of(manifest: Manifest) -> Pyfunc:
    return task_of(manifest).pyfunc or tensors.PYFUNC
