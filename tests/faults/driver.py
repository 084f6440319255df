"""Run commands through a faulty gateway, and after each compare what it said with what the server holds."""

import collections
import contextlib
import json
import random
import shutil
import threading
import uuid
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

import registry
from flows.cli import main
from flows.publish.register import publish
from flows.publish.reuse import KEY_TAG, find_version
from flows.publish.tracking import export_run
from registry.bundle.files import sha256_of
from registry.bundle.manifest import MANIFEST_NAME
from registry.cli.command import Result, reports
from registry.loading import watch
from registry.operations import claims
from registry.storage import cache, deadline, opening, pruning, sightings
from registry.storage.policies import POLICY_TAG
from registry.storage.reference import MANIFEST_TAG
from registry.storage.store import Store
from tests.faults.gateway import FaultyGateway
from tests.faults.schedule import Schedule
from tests.support.bundles import write_bundle
from tests.support.policies import write_policy
from tests.support.stores import use_store
from tests.support.versions import assert_serves

# Every model has these versions. A good one multiplies by its own number.
GOOD, OTHER_SIGNATURE = (1, 2, 3), 4
SLOTS = {"--alias": "live", "--stage": "Production"}
NO_VERDICT = {"outage", "access", "unconfirmed"}  # the kinds of error that blame neither the model nor the caller


@click.command()
@click.argument("name")
@click.argument("folder", type=Path)
@reports
def export(name, folder):
    """An export's calls to the store, around a bundle that is already built."""
    store = Store()
    number = find_version(store, name, folder.name)
    if number is None:
        with export_run(store, name, {"variants": "onnx,int8"}) as run_id:
            number = publish(store, run_id, folder, name, tags={KEY_TAG: folder.name})
    return Result({"version": number}, [])


@click.command()
@click.argument("uri")
@reports
def load(uri):
    model = registry.load(uri, threads=1)
    assert_serves(model, model.version)
    return Result({"version": model.version, "stale": model.stale}, [])


def witness_in_turn(*arguments, **options):
    """The schedule follows one caller. A background thread would take the good replies that are owed to a load."""
    sightings.witness(*arguments, **options)
    sightings.settle()


@contextlib.contextmanager
def driving(server, artifacts, home, seed):
    """A Driver for a server that keeps its files in `artifacts`. Pauses are cut out, and no timeout is in reach."""
    with pytest.MonkeyPatch.context() as patch, FaultyGateway(server) as gateway:
        use_store(patch, gateway.url)
        patch.setenv("ORTSHIP_CACHE", str(home / "cache"))
        patch.setenv("ORTSHIP_TIMEOUT", "120")
        patch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "120")
        patch.setattr(deadline, "FIRST_PAUSE", 0)
        patch.setattr(claims, "ABANDONED_AFTER_SECONDS", 0)
        for module in (opening, watch):
            patch.setattr(module, "witness", witness_in_turn)
        yield Driver(Store(server, server), gateway, artifacts, home, random.Random(seed))


class Driver:
    def __init__(self, direct, gateway, artifacts, home, random):
        self.direct, self.gateway, self.artifacts, self.home, self.random = direct, gateway, artifacts, home, random
        self.schedule = gateway.choose = Schedule(random)
        self.lasting_share = 0.5
        self.outcomes, self.output = collections.Counter(), ""
        self.run = direct.client.create_run("0").info
        self.sources = {number: f"{self.run.artifact_uri}/{number}/artifacts" for number in (*GOOD, OTHER_SIGNATURE)}
        for number, source in self.sources.items():
            write_bundle(self.stored(source), scale=number, input_name="x" if number in GOOD else "z")
            (self.stored(source) / "note.txt").write_text("In no manifest, as MLflow's own files are not.")

    def stored(self, uri):
        return self.artifacts / uri.removeprefix("mlflow-artifacts:/")

    def new_model(self):
        """Versions 1 to 4, with version 1 holding both the stage and the alias."""
        self.name, client = f"model-{uuid.uuid4().hex[:8]}", self.direct.client
        client.create_registered_model(self.name)
        for source in self.sources.values():
            tags = {MANIFEST_TAG: sha256_of(self.stored(source) / MANIFEST_NAME)}
            client.create_model_version(self.name, source, self.run.run_id, tags, description="A", await_creation_for=0)
        self.holders = {flag: [] for flag in SLOTS}  # what rollbacks must walk back through
        self.moves, self.pulled = [], None
        for flag in SLOTS:
            self.move_in_ui(flag, 1)
        self.command(None, main, "history", self.name)

    def episode(self, flags=tuple(SLOTS), exports=3):
        """One model's life, with each command at least once."""
        self.new_model()
        for flag in flags:
            self.promote(flag, OTHER_SIGNATURE)
            self.promote(flag, 2)
            self.move_in_ui(flag, 3)
            self.history()
            self.load(flag)
            self.pull(flag)
            self.rollback(flag)
            self.rollback(flag)
        self.history()
        for _ in range(exports):  # An export makes as many requests as all the rest.
            self.export()

    def release(self):
        """A model's life under a policy: a move in the UI waits for its approval, and a copy comes and goes."""
        self.new_model()
        self.policy()
        self.move_in_ui("--alias", 2)
        said = self.command("refused load", load, self.uri("--alias"), verdict="gate")
        self.expect("error" in said, "a version with no approval loaded")
        self.approve(2)
        self.load("--alias")
        said = self.command("refused delete", main, "delete", self.name, 2, "--yes", verdict="gate")
        self.expect("error" in said and len(self.direct.versions(self.name)) == 4, "the holder was deleted")
        self.delete(*self.copy(2))

    def policy(self):
        arguments = ["policy", self.name, write_policy(self.home, "lead", max_slowdown=1e6)]
        if "error" in self.command("policy", main, *arguments):
            self.command(None, main, *arguments)
        self.expect(POLICY_TAG in self.direct.client.get_registered_model(self.name).tags, "it is not stored")
        rows = [row["action"] for row in self.command(None, main, "history", self.name)["history"]]
        self.expect(rows.count("policy") == 1, f"the history has {rows}")

    def approve(self, number):
        arguments = ["approve", self.name, number, "--key", self.home / "lead.pem"]
        if "error" in self.command("approve", main, *arguments):
            self.command(None, main, *arguments)
        # A promotion counts an approval only if it signed every file as it is stored.
        self.command(None, main, "promote", self.name, number, "--alias", "other", "--dry-run")
        approvals = self.command(None, main, "show", f"models:/{self.name}/{number}")["approvals"]
        self.expect(len(approvals) == 1, f"it has {len(approvals)} approvals")

    def copy(self, number):
        """Returns the copy's name and number."""
        name, source = f"{self.name}-copy", self.stored(self.sources[number])
        arguments = ["copy", f"models:/{self.name}/{number}", "--name", name]
        said = self.command("copy", main, *arguments)
        if "error" in said:
            said = self.command(None, main, *arguments)
        numbers = [version.number for version in self.direct.versions(name)]
        twins = bool(self.schedule.lasting) and said["version"] in numbers
        self.expect(twins or numbers == [said["version"]], f"its versions are {numbers}")
        for copied in numbers:
            self.expect_whole(self.folder_of(name, copied), source)
        return name, said["version"]

    def delete(self, name, number):
        folder = self.folder_of(name, number)
        before = shutil.copytree(folder, self.home / uuid.uuid4().hex)
        if "error" in self.command("delete", main, "delete", name, number, "--yes"):
            left = [number] if self.has(name, number) else []
            if left:
                self.expect_whole(folder, before)
            self.command(None, main, "delete", name, *left, "--yes")
        self.expect(not self.has(name, number), "the version is still there")
        self.expect(not any(path.is_file() for path in folder.rglob("*")), "its files were not freed")
        shutil.rmtree(before)

    def has(self, name, number):
        return any(version.number == number for version in self.direct.versions(name))

    def folder_of(self, name, number):
        return self.stored(self.direct.client.get_model_version_download_uri(name, str(number)))

    def expect_whole(self, root, original):
        for file in (path.relative_to(original) for path in original.rglob("*") if path.is_file()):
            whole = (root / file).is_file() and sha256_of(root / file) == sha256_of(original / file)
            self.expect(whole, f"{file} is not stored as it was built")

    def promote(self, flag, number):
        before = self.holder(flag)
        arguments = ["promote", self.name, number, flag, SLOTS[flag], "--max-slowdown", 1e6]
        if number == OTHER_SIGNATURE:
            said = self.command("refused promote", main, *arguments, verdict="gate")
            self.expect("error" in said and self.holder(flag) == before, "an unfit version went live")
            return
        said = self.settled(flag, before, self.command(f"promote {flag}", main, *arguments), arguments)
        self.expect(self.holder(flag) == said["version"] == number, "it is not the holder")
        self.holders[flag].append(number)
        self.moves.append(("promote", flag, number))

    def rollback(self, flag):
        before, arguments = self.holders[flag].pop(), ["rollback", self.name, flag, SLOTS[flag]]
        said = self.settled(flag, before, self.command(f"rollback {flag}", main, *arguments), arguments)
        self.expect(self.holder(flag) == said["version"] == self.holders[flag][-1], "it did not go back just one")
        self.moves.append(("rollback", flag, said["version"]))

    def settled(self, flag, before, said, arguments):
        """What a move said or, if it failed, what it says when it is repeated with no faults."""
        if "error" not in said:
            return said
        self.expect(said["kind"] == "unconfirmed" or self.holder(flag) == before, "it failed, and moved")
        return self.command(None, main, *arguments)

    def move_in_ui(self, flag, number):
        if flag == "--alias":
            self.direct.client.set_registered_model_alias(self.name, SLOTS[flag], str(number))
        else:
            self.direct.client.transition_model_version_stage(self.name, str(number), SLOTS[flag], True)
        self.holders[flag].append(number)
        self.moves.append(("outside", flag, number))

    def history(self):
        said = self.command("history", main, "history", self.name)
        if "error" in said:
            return
        rows = [(row["action"], "--alias" if row["alias"] else "--stage", row["version"]) for row in said["history"]]
        for flag in SLOTS:
            found, made = ([move for move in moves if move[1] == flag] for moves in (rows, self.moves))
            self.expect(found == made, f"the history has {found}, and not {made}")
        times = [row["at"] for row in said["history"]]
        self.expect(times == sorted(times), "the rows are out of order")

    def load(self, flag):
        said = self.command("load", load, self.uri(flag))
        self.expect("error" in said or said == {"version": self.holder(flag), "stale": False}, "another version loaded")

    def pull(self, flag):
        folder = self.home / "pulled" / self.name
        said = self.command("pull", main, "pull", self.uri(flag), "--to", folder)
        self.pulled = self.pulled if "error" in said else self.holder(flag)
        if self.pulled is not None:
            assert_serves(registry.load(folder, threads=1), self.pulled)

    def export(self):
        name = self.name if self.random.random() < 0.5 else f"{self.name}-new"
        folder = shutil.copytree(self.stored(self.sources[2]), self.home / uuid.uuid4().hex)
        said = self.command("export", export, name, folder)
        new = self.exported(name, folder)
        if said.get("kind") == "unconfirmed":
            said, new = self.command(None, export, name, folder), self.exported(name, folder)
        # With the store down, a twin that a late request registered cannot be removed. It is whole all the same.
        twins = bool(self.schedule.lasting) and said.get("version") in new
        self.expect(twins or new == ([] if "error" in said else [said["version"]]), f"its versions are {new}")
        shutil.rmtree(folder)

    def exported(self, name, folder):
        """The versions that this export registered. Each must be whole in the store."""
        versions = [version for version in self.direct.versions(name) if version.tags.get(KEY_TAG) == folder.name]
        for version in versions:
            root = self.folder_of(name, version.number)
            self.expect_whole(root, folder)
            self.expect(sha256_of(root / MANIFEST_NAME) == version.tags[MANIFEST_TAG], "the pin is wrong")
        return [version.number for version in versions]

    def swaps(self, count):
        """Move an alias under a watch that is answering requests, which must follow through the faults."""
        self.new_model()
        threads, wrong, done = threading.active_count(), [], threading.Event()

        def ask(live):
            while not done.wait(0.005):
                model = live.current
                try:
                    assert_serves(model, model.version)
                except Exception as error:
                    wrong.append(error)

        with registry.watch(self.uri("--alias"), interval=1e5, threads=1) as live:
            caller = threading.Thread(target=ask, args=(live,))
            caller.start()
            try:
                for _ in range(count):
                    self.swap(live)
            finally:
                done.set()
                caller.join()
        self.expect(not wrong, f"a request failed: {wrong[:1]}")
        self.expect(threading.active_count() <= threads + 5, "threads were left behind")

    def swap(self, live):
        before, number = live.version, self.random.choice([number for number in GOOD if number != live.version])
        self.direct.client.set_registered_model_alias(self.name, SLOTS["--alias"], str(number))
        if self.random.random() < 0.1:
            pruning.prune(0)
        self.schedule.begin("swap")
        status = live.refresh()
        self.expect(status.ok and live.version == number, f"the watch did not go from {before} to {number}: {status}")
        self.outcomes["swap: followed"] += 1

    def command(self, label, command, *arguments, verdict=None):
        """Run a command with an empty cache, and with faults unless `label` is None. Returns its JSON."""
        shutil.rmtree(cache.bundles_folder(), ignore_errors=True)
        shutil.rmtree(cache.refs_folder(), ignore_errors=True)
        lasting, log = self.schedule.lasting, self.schedule.log
        self.schedule.begin(label, self.lasting_share)
        result = CliRunner().invoke(command, [*map(str, arguments), "--json"])
        self.gateway.deliver_late()
        self.output = result.stderr
        if '"kind": "interrupted"' in result.stdout:
            raise KeyboardInterrupt
        self.expect(isinstance(result.exception, SystemExit | None), f"it raised {result.exception!r}")
        said = json.loads(result.stdout)
        self.expect(result.exit_code == ("error" in said), "its exit status contradicts its JSON")
        self.expect(said.get("kind") in {verdict, *(NO_VERDICT if self.schedule.lasting else ())}, f"it said {said}")
        if label is None:
            self.schedule.lasting, self.schedule.log = lasting, log
        else:
            self.outcomes[f"{label.partition(' --')[0]}: {said.get('kind', 'done')}"] += 1
        return said

    def holder(self, flag):
        model = self.direct.client.get_registered_model(self.name)
        if flag == "--alias":
            return int(model.aliases[SLOTS[flag]])
        return next(int(version.version) for version in model.latest_versions if version.current_stage == SLOTS[flag])

    def uri(self, flag):
        return f"models:/{self.name}{'@' if flag == '--alias' else '/'}{SLOTS[flag]}"

    def expect(self, condition, complaint):
        assert condition, "\n".join([f"{self.schedule.command}: {complaint}", self.output, *self.schedule.log[-25:]])
