"""Policies, keys and approvals as files and tags, with no registry."""

import hashlib

import pytest
from cryptography.hazmat.primitives.asymmetric import ec, ed25519
from hypothesis import given
from hypothesis import strategies as st

from registry.bundle import trust
from registry.bundle.approval import Approval, Claim, sign
from registry.bundle.keys import PrivateKey
from registry.bundle.policy import pinned_policy, read_policy
from registry.errors import InputError
from tests.support.policies import write_key, write_policy

PIN = "a" * 64


@pytest.fixture(scope="module")
def signed(tmp_path_factory):
    """A policy, and the tags of an approval of so many files that one tag cannot hold it."""
    folder = tmp_path_factory.mktemp("keys")
    policy = read_policy(write_policy(folder, "lead"))
    files = {f"golden/{number}": hashlib.sha256(bytes([number])).hexdigest() for number in range(200)}
    claim = Claim(model="m", files=files | {"manifest.json": PIN}, at="2030-01-01T00:00:00Z")
    return policy, sign(claim, PrivateKey(folder / "lead.pem", str))


def counted(policy, tags, name="m", pin=PIN):
    return trust.names(trust.verified(policy, name, pin, tags))


def test_a_large_approval_is_spread_over_tags_that_mlflow_accepts(signed):
    policy, approval = signed
    tags = approval.tags()
    assert len(tags) > 1 and max(map(len, tags.values())) <= 5000
    assert counted(policy, dict(reversed(tags.items()))) == ["lead"]
    for lost in tags:
        assert counted(policy, {key: value for key, value in tags.items() if key != lost}) == []


def test_an_approval_holds_for_one_name_and_one_manifest(signed):
    policy, approval = signed
    for other in ({"name": "M"}, {"pin": "b" * 64}, {"pin": None}):
        assert counted(policy, approval.tags(), **other) == []


def test_a_statement_that_was_changed_or_signed_by_another_key_counts_for_nothing(signed, tmp_path):
    policy, approval = signed
    renamed = Approval(approval.key, approval.payload.replace(b'"m"', b'"n"'), approval.signature)
    assert counted(policy, renamed.tags(), name="n") == []
    strangers = sign(approval.claim(), PrivateKey(write_key(tmp_path, "stranger"), str))
    assert counted(policy, strangers.tags()) == []
    assert counted(policy, Approval(approval.key, strangers.payload, strangers.signature).tags()) == []


@given(st.integers(0, 4999), st.text(max_size=3))
def test_a_damaged_tag_counts_for_nothing(signed, place, text):
    policy, approval = signed
    tags = approval.tags()
    key, value = min(tags.items())
    tags[key] = value[:place] + text + value[place + 1 :]
    assert counted(policy, tags) == ["lead"] * (tags[key] == value)


@given(st.binary(max_size=40), st.text("ABCD/+=", max_size=12))
def test_any_key_and_signature_can_be_read(signature, key):
    assert counted(None, Approval(key, b"{}", signature).tags()) == []


def test_the_defaults(tmp_path):
    policy = read_policy(write_policy(tmp_path, "lead", "qa"))
    assert policy.approvals == 1 and policy.covers("Staging", None) and policy.covers(None, "any")
    assert not policy.covers("Archived", None)
    narrow = read_policy(write_policy(tmp_path, applies_to=["production", "@champion"]))
    assert narrow.approvals == 0 and narrow.covers("Production", None) and narrow.covers(None, "champion")
    assert not narrow.covers("Staging", None) and not narrow.covers(None, "Champion")


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("aprovals = 1", "at aprovals: there is no such rule"),
        ("approvals = 1", "approvals is 1, but .approvers. lists 0"),
        ("approvals = true", "at approvals"),
        ("approvals = -1", "at approvals"),
        ('applies_to = ["champion"]', 'an alias such as "@champion"'),
        ('applies_to = ["@latest"]', 'an alias such as "@champion"'),
        ('require = "int8"', "at require: Input should be a list"),
        ('manifests = ["0123abcd"]', "at manifests: give each whole sha256"),
        ("max_drop = nan", "at max_drop"),
        ("max_slowdown = 0.5", "at max_slowdown"),
        ("approvals = ", "not valid TOML"),
        ('approvers = ["lead.pub"]', "approvers is a table"),
        ('[approvers]\nlead = "lead.pub"\nmax_drop = 1', "Rules go above"),
        ('[approvers]\nlead = "lead.pub"\ntwin = "lead.pub"', "lead and twin have the same key"),
        ('[approvers]\nlead = "lead.pem"', "is a private key"),
        ('[approvers]\nlead = "gone.pub"', "Cannot read the key .*gone.pub"),
        ('[approvers]\nlead = "policy.toml"', "not a public key"),
        ('[approvers]\nlead = "other.pub"', "not an EC key on P-256"),
    ],
)
def test_a_wrong_policy_is_explained(tmp_path, text, problem):
    write_key(tmp_path, "lead"), write_key(tmp_path, "other", ed25519.Ed25519PrivateKey.generate())
    (tmp_path / "policy.toml").write_text(text)
    with pytest.raises(InputError, match=problem):
        read_policy(tmp_path / "policy.toml")


@pytest.mark.parametrize("value", ["", "gone.toml"])
def test_a_pin_that_leads_nowhere_is_an_error(value, monkeypatch):
    monkeypatch.setenv("ORTSHIP_POLICY", value)
    with pytest.raises(InputError):
        pinned_policy()


def test_private_keys(tmp_path):
    locked = write_key(tmp_path, "locked", ec.generate_private_key(ec.SECP521R1()), password="open")
    assert PrivateKey(locked, lambda: "open").sign(b"")
    with pytest.raises(InputError, match="password does not open"):
        PrivateKey(locked, lambda: "wrong")
    with pytest.raises(InputError, match="not a private key"):
        PrivateKey(tmp_path / "locked.pub", str)
    with pytest.raises(InputError, match="Cannot read the key that was given"):
        PrivateKey(tmp_path / locked.read_text(), str)
