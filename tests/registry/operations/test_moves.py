from dataclasses import replace

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from mlflow import MlflowClient

import registry
from registry.errors import NotFoundError
from registry.operations import moves
from registry.storage import outside
from registry.storage.reference import STAGES, Version
from registry.storage.store import Store
from tests.support.publishing import add_versions, move_in_ui

pytestmark = pytest.mark.usefixtures("store")


@pytest.fixture
def client(store, tmp_path):
    add_versions(tmp_path / "b", "m", 3)
    return Store().client


def story():
    return [(move.action, move.target, move.previous, move.version) for move in registry.history("m")]


def test_a_move_says_who_when_and_why(client, monkeypatch):
    monkeypatch.setenv("ORTSHIP_USER", "release-job")
    before = moves.timestamp()
    registry.promote("m", 1, alias="a", reason="first light")
    [move] = registry.history("m")
    assert (move.by, move.reason, move.alias) == ("release-job", "first light", "a")
    assert before <= move.at <= moves.timestamp()


def test_an_alias_moved_and_removed_in_the_ui(client):
    registry.promote("m", 1, alias="a")
    client.set_registered_model_alias("m", "a", "3")
    assert story()[1:] == [("outside", "@a", 1, 3)]
    assert registry.history("m")[-1].by is None
    assert registry.rollback("m", alias="a").version == 1
    client.delete_registered_model_alias("m", "a")
    assert registry.rollback("m", alias="a").version == 1
    assert story()[1:] == [
        ("outside", "@a", 1, 3),
        ("rollback", "@a", 3, 1),
        ("outside", "@a", 1, None),
        ("rollback", "@a", None, 1),
    ]


def test_holders_that_the_ui_left_in_a_stage_are_found(client):
    move_in_ui("m", 1, "Production"), move_in_ui("m", 3, "Production")
    move_in_ui("m", 2, "Production")  # lower than 3, so it never loaded
    assert story() == [("outside", "Production", None, 1), ("outside", "Production", 1, 3)]
    assert registry.rollback("m", stage="Production").version == 1
    assert [version.stage for version in Store().versions("m")] == ["Production", "Archived", "Archived"]


def test_an_older_version_promoted_in_the_ui_with_archiving(client):
    registry.promote("m", 2, stage="Production")
    move_in_ui("m", 1, "Production", archive=True)
    assert registry.rollback("m", stage="Production").version == 2
    assert story()[1:] == [("outside", "Production", 2, 1), ("rollback", "Production", 1, 2)]


def test_leaving_one_stage_for_another_is_no_outside_move(client):
    for stage in ("Staging", "Production", "Archived"):
        registry.promote("m", 1, stage=stage)
    assert story() == [
        ("promote", "Staging", None, 1),
        ("promote", "Production", None, 1),
        ("vacate", "Staging", 1, None),
        ("promote", "Archived", None, 1),
        ("vacate", "Production", 1, None),
    ]


@pytest.mark.parametrize("took_effect", [False, True])
def test_a_mover_that_is_cut_off_leaves_a_true_history(client, monkeypatch, took_effect):
    set_alias = MlflowClient.set_registered_model_alias

    def cut_off(*arguments):
        if took_effect:
            set_alias(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(MlflowClient, "set_registered_model_alias", cut_off)
        registry.promote("m", 1, alias="a")
    expected = [("promote", "@a", None, 1)] * took_effect
    assert story() == expected
    registry.promote("m", 2, alias="a")
    assert story() == [*expected, ("promote", "@a", 1 if took_effect else None, 2)]


def test_the_first_format_is_read_and_a_later_one_is_left_alone(client, caplog):
    stored = '{"format":1,"action":"promote","alias":"a","version":1,"previous":null,"at":"2026-01-02T03:04:05Z"}'
    client.set_registered_model_tag("m", "mlflow.ortship.move.000001", stored)
    client.set_registered_model_tag("m", "mlflow.ortship.move.000002", '{"format":2}')
    client.set_registered_model_alias("m", "a", "1")
    registry.promote("m", 2, alias="b")
    assert story() == [("promote", "@a", None, 1), ("promote", "@b", None, 2)]
    assert client.get_registered_model("m").tags["mlflow.ortship.move.000002"] == '{"format":2}'
    assert "newer ortship" in caplog.text


def test_an_unknown_model_is_named():
    with pytest.raises(NotFoundError, match="no model named 'nothing'"):
        registry.history("nothing")


def test_what_the_history_has_shown_it_keeps_with_its_time(client, monkeypatch):
    client.set_registered_model_alias("m", "a", "1")
    [first] = registry.history("m")
    assert (first.previous, first.previous_known) == (None, False)
    with pytest.raises(NotFoundError, match="so that one is unknown"):
        registry.rollback("m", alias="a")
    monkeypatch.setattr(moves, "timestamp", lambda milliseconds=None: "2999-01-01T00:00:00Z")
    client.set_registered_model_alias("m", "a", "2")
    assert registry.history("m")[0] == first and registry.history("m")[1].previous_known
    assert registry.rollback("m", alias="a").version == 1


def test_the_version_that_the_ui_archived_is_the_previous_holder(client):
    for number in (1, 2, 3):
        move_in_ui("m", number, "Production", archive=True)
    assert story() == [("outside", "Production", None, 2), ("outside", "Production", 2, 3)]
    assert not registry.history("m")[0].previous_known
    assert registry.rollback("m", stage="Production").version == 2


@settings(max_examples=500, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(st.integers(1, 5), st.sampled_from(STAGES), st.booleans()), max_size=8), st.integers(0, 8))
def test_every_holder_that_is_worked_out_did_hold_the_stage(steps, seen_at):
    versions, holders = {number: Version("m", number) for number in range(1, 6)}, [None]
    for time, (number, stage, archive) in enumerate(steps, start=1):
        for other in [v for v in versions.values() if v.stage == stage == "Production" and archive]:
            versions[other.number] = replace(other, stage="Archived", updated_at=time)
        versions[number] = replace(versions[number], stage=stage, updated_at=time)
        holders.append(max((v.number for v in versions.values() if v.stage == "Production"), default=None))
    since = holders[min(seen_at, len(steps)) :]
    found = outside.changes({("Production", None): since[0]}, list(versions.values()), {})
    chain = [since[0], *(change.version for change in found if change.slot[0] == "Production")]
    assert chain[-1] == holders[-1] and set(chain) <= set(holders)


def test_each_change_of_policy_is_a_row_whoever_makes_it(client, monkeypatch):
    monkeypatch.setenv("ORTSHIP_USER", "lead")
    registry.promote("m", 1, alias="a")
    with moves.recording_policy(Store(), "m", "a limit on drops"):
        client.set_registered_model_tag("m", "mlflow.ortship.policy", '{"max_drop": 0.5}')
    registry.promote("m", 2, alias="a")
    client.delete_registered_model_tag("m", "mlflow.ortship.policy")
    changes = [(move.by, move.reason) for move in registry.history("m") if move.action == "policy"]
    assert changes == [("lead", "a limit on drops"), (None, "removed in MLflow's UI or API")]
    assert registry.rollback("m", alias="a").version == 1
    assert len(registry.history("m")) == 5
