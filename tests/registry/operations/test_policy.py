"""A policy on the registered model: `approve`, `promote` and `rollback` obey it, and so do loads."""

import json
import shutil

import pytest
from cryptography.hazmat.primitives.asymmetric import ec

import registry
from flows.cli import main
from registry.errors import GateError
from registry.operations.promote import RefusedError
from registry.storage.policies import POLICY_TAG
from registry.storage.store import Store
from tests.support.bundles import register
from tests.support.policies import approval_tags, said, set_policy, set_tags, sign, write_key, write_policy
from tests.support.publishing import publish_version, slowed, stored_file
from tests.support.stores import use_store
from tests.support.versions import assert_serves


def page(shelf, number):
    return shelf.client.get_model_version(shelf.name, str(number)).description


def test_a_version_moved_in_the_ui_is_held_until_two_keys_approve_it(shelf, tmp_path):
    name, lead, qa = shelf.name, tmp_path / "lead.pem", tmp_path / "qa.pem"
    shelf.add(promote=False), shelf.add(scale=2, promote=False)
    set_policy(name, tmp_path, "lead", "qa", approvals=2, applies_to=["@champion"])
    assert "it needs 2 approvals, from lead and qa" in page(shelf, 2)
    sign(name, 1, lead), sign(name, 1, qa)
    registry.promote(name, 1, alias="champion")
    with registry.watch(shelf.champion, interval=1e5, threads=1) as live:
        shelf.promote(2)
        assert_serves(registry.load(shelf.production), 2)  # the policy does not cover the stage
        first = sign(name, 2, lead)
        assert "version 1" in first["checks"][2]["detail"] and first["missing"]
        assert sign(name, 2, lead)["repeated"] and len(approval_tags(shelf.client, name, 2)) == 1
        status = live.refresh()
        assert (status.state, status.version) == ("held", 1) and "it needs 1 more approval, from qa" in status.error
        assert "**Approved by** lead on 20" in page(shelf, 2) and "1 more approval, from qa" in page(shelf, 2)
        with pytest.raises(GateError, match=f"ortship approve {name} 2 --key"):
            registry.load(shelf.champion)
        assert "1 more approval" in said(main, "pull", shelf.champion, "--to", "folder", ok=False)["error"]
        assert sign(name, 2, qa)["missing"] == [] and "Meets the policy" in page(shelf, 2)
        assert live.refresh().ok
        assert_serves(live, 2)
        assert registry.rollback(name, alias="champion").version == 1 == live.refresh().version


@pytest.mark.slow
def test_a_removed_key_counts_for_nothing_and_the_history_says_so(shelf, tmp_path):
    shelf.add()
    assert said(main, "policy", shelf.name)["policy"] is None
    assert "needs 1 approval" in set_policy(shelf.name, tmp_path, "lead")["holders"][0]["refusal"]
    sign(shelf.name, 1, tmp_path / "lead.pem")
    with registry.watch(shelf.champion, interval=1e5, threads=1) as live:
        assert not set_policy(shelf.name, tmp_path, "lead")["changed"]
        set_policy(shelf.name, tmp_path, "qa")
        assert live.refresh().state == "held" and "from qa" in live.status.error
        assert_serves(live)
    with pytest.raises(GateError, match="from qa"):
        registry.load(shelf.production)
    assert "Approved by" not in page(shelf, 1)
    assert "does not list this key" in sign(shelf.name, 1, tmp_path / "lead.pem", ok=False)["error"]
    changes = [move for move in registry.history(shelf.name) if move.action == "policy"]
    assert ["from lead" in move.reason for move in changes] == [True, False] and changes[1].by


@pytest.mark.slow
def test_an_approval_under_the_earlier_key_still_counts(shelf, tmp_path):
    shelf.add()
    set_policy(shelf.name, tmp_path, "lead")
    sign(shelf.name, 1, tmp_path / "lead.pem")
    [(key, value)] = approval_tags(shelf.client, shelf.name, 1).items()
    shelf.client.delete_model_version_tag(shelf.name, "1", key)
    set_tags(shelf.client, shelf.name, 1, {key.removeprefix("mlflow."): value})
    assert_serves(registry.load(shelf.champion))
    assert sign(shelf.name, 1, tmp_path / "lead.pem")["repeated"]


@pytest.mark.slow
def test_a_damaged_policy_admits_nothing_until_it_is_stored_again(shelf, tmp_path):
    shelf.add()
    shelf.client.set_registered_model_tag(shelf.name, POLICY_TAG, '{"a_rule_of_a_later_release": 1}')
    for call in (lambda: registry.load(shelf.champion), lambda: registry.promote(shelf.name, 1, alias="a")):
        with pytest.raises(GateError, match="damaged, or from a newer ortship"):
            call()
    set_policy(shelf.name, tmp_path)
    assert_serves(registry.load(shelf.champion))


@pytest.mark.slow
def test_no_option_stands_in_for_an_approval_or_a_variant(shelf, tmp_path):
    name = shelf.name
    shelf.add(promote=False), shelf.add(broken=["int8"], promote=False)
    set_policy(name, tmp_path, "lead", require=["int8"])
    with pytest.raises(RefusedError, match=r"(?s)needs 1 approval, from lead.*no option loosens"):
        registry.promote(name, 1, stage="Production", force=True, reason="urgent")
    refused = sign(name, 2, tmp_path / "lead.pem", "--force", "--reason", "urgent", ok=False)
    assert "its int8 variant must have passed, and is failed" in refused["error"]
    sign(name, 1, tmp_path / "lead.pem", "--dry-run")
    assert approval_tags(shelf.client, name, 1) == approval_tags(shelf.client, name, 2) == {}
    assert registry.promote(name, 2, stage="Archived").moved


@pytest.mark.slow
def test_the_limits_hold_in_promote_and_in_the_ui(shelf, tmp_path):
    name = shelf.name
    for score in (90.0, 80.0, 89.8, 79.9):
        shelf.add(metrics={"score": score}, promote=False)
    set_policy(name, tmp_path, max_drop=0.5, max_slowdown=1e6, applies_to=["@champion"])
    registry.promote(name, 1, alias="champion")
    loose = {"max_drop": 50, "force": True, "reason": "urgent"}
    with pytest.raises(RefusedError, match=r"a drop of more than 0\.5"):
        registry.promote(name, 2, alias="champion", **loose)
    with pytest.raises(RefusedError, match=r"a drop of more than 0\.1"):
        registry.promote(name, 3, alias="champion", max_drop=0.1)

    registry.promote(name, 2, alias="uncovered", **loose)
    shelf.promote(2)
    with pytest.raises(GateError, match=f"not been checked against its limits.*promote {name} 2 --alias champion"):
        registry.load(shelf.champion)
    for number in (2, 4):  # Version 2 never served, so both are compared with version 1.
        with pytest.raises(RefusedError, match="score 90"):
            registry.promote(name, number, alias="champion", **loose)
    shelf.client.delete_registered_model_alias(name, "champion")
    with pytest.raises(RefusedError, match="score 90"):
        registry.promote(name, 4, alias="champion", **loose)

    shelf.promote(3)
    assert registry.promote(name, 3, alias="champion").loosened == []
    assert registry.load(shelf.champion).version == 3
    assert "a rollback of" in said(main, "delete", name, "1", "--yes", ok=False)["error"]
    assert registry.rollback(name, alias="champion").version == 1


@pytest.mark.slow
def test_an_approver_can_force_only_what_the_policy_leaves_open(store, tmp_path):
    lead, force = tmp_path / "lead.pem", ("--force", "--reason", "new callers")
    publish_version(tmp_path / "1", "m")
    publish_version(tmp_path / "2", "m", slowed)
    publish_version(tmp_path / "3", "m", input_name="z")
    set_policy("m", tmp_path, "lead", max_slowdown=2)
    sign("m", 1, lead)
    registry.promote("m", 1, stage="Production")
    assert "speed" in sign("m", 2, lead, *force, ok=False)["error"]
    assert "add --force" in sign("m", 3, lead, ok=False)["error"]
    [approval] = sign("m", 3, lead, *force)["approvals"]
    assert approval["reason"] == "new callers" and approval["overrode"][0].startswith("signature")


@pytest.mark.slow
def test_a_new_export_says_what_it_lacks_and_its_copy_keeps_its_approval(store, server, name, tmp_path, monkeypatch):
    register(tmp_path / "1", name)
    set_policy(name, tmp_path, "lead")
    use_store(monkeypatch, store)
    register(tmp_path / "2", name)
    set_policy(name, tmp_path, "lead")
    register(tmp_path / "3", name, scale=3)
    assert "it needs 1 approval, from lead" in Store().client.get_model_version(name, "2").description
    sign(name, 2, tmp_path / "lead.pem")
    said(main, "copy", f"models:/{name}/2", "--to", server)
    use_store(monkeypatch, server)
    registry.promote(name, 2, alias="champion")
    assert_serves(registry.load(f"models:/{name}@champion", policy=tmp_path / "policy.toml"), 3)


@pytest.mark.slow
def test_a_rollback_needs_a_version_that_meets_the_policy(shelf, tmp_path):
    shelf.add(), registry.history(shelf.name), shelf.add(scale=2)
    set_policy(shelf.name, tmp_path, "lead")
    sign(shelf.name, 2, tmp_path / "lead.pem")
    set_tags(shelf.client, shelf.name, 1, approval_tags(shelf.client, shelf.name, 2))
    with pytest.raises(GateError, match="needs 1 approval"):
        registry.rollback(shelf.name, alias="champion")


@pytest.mark.slow
def test_an_approval_binds_the_files_that_only_mlflow_runs(store, tmp_path):
    register(tmp_path / "b", "m")
    set_policy("m", tmp_path, "lead")
    for path in ("code/ortship.zip", "MLmodel", "code/added.py"):
        sign("m", 1, tmp_path / "lead.pem")
        registry.promote("m", 1, stage="Production", dry_run=True)
        stored_file("m", 1, path).write_text("changed")
        with pytest.raises(RefusedError, match="stored files have changed since lead approved it"):
            registry.promote("m", 1, stage="Production")


@pytest.mark.slow
def test_the_variable_adds_rules_to_a_promotion_and_takes_none_away(shelf, tmp_path, monkeypatch):
    shelf.add(promote=False)
    for stored, pinned in [(["lead"], []), ([], ["lead"])]:
        set_policy(shelf.name, tmp_path, *stored)
        monkeypatch.setenv("ORTSHIP_POLICY", str(write_policy(tmp_path, *pinned, file="pinned.toml")))
        with pytest.raises(RefusedError, match="needs 1 approval"):
            registry.promote(shelf.name, 1, alias="champion")


@pytest.mark.slow
def test_openssfs_library_verifies_an_approval(store, tmp_path, monkeypatch):
    from model_signing import verifying

    register(tmp_path / "b", "m")
    key = write_key(tmp_path, "lead", password="open")
    assert "ORTSHIP_KEY_PASSWORD" in sign("m", 1, key, ok=False)["error"]
    monkeypatch.setenv("ORTSHIP_KEY_PASSWORD", "open")
    for curve in (ec.SECP256R1(), ec.SECP384R1(), ec.SECP521R1()):
        signature = sign("m", 1, write_key(tmp_path, "lead", ec.generate_private_key(curve), "open"))["signature"]
        assert signature in [approval["signature"] for approval in said(main, "show", "models:/m/1")["approvals"]]
        (tmp_path / "model.sig").write_text(json.dumps(signature))
        folder = shutil.copytree(stored_file("m", 1, ""), tmp_path / curve.name)
        verifier = verifying.Config().use_elliptic_key_verifier(public_key=tmp_path / "lead.pub")
        verifier.verify(folder, tmp_path / "model.sig")
        (folder / "code" / "ortship.zip").write_text("changed")
        with pytest.raises(ValueError, match="mismatch"):
            verifier.verify(folder, tmp_path / "model.sig")
