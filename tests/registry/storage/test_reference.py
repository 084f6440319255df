import pytest
from hypothesis import given
from hypothesis import strategies as st
from mlflow.store.artifact.utils.models import _parse_model_uri

from registry.errors import InputError
from registry.storage.reference import STAGES, Reference, parse_reference

names = st.text("aZ09 @._-'%?#é模\n", min_size=1, max_size=30).filter(str.strip)
aliases = st.text("aZ09_-", min_size=1, max_size=10)


def references(names):
    return st.one_of(
        st.builds(Reference, names),
        st.builds(Reference, names, stage=st.sampled_from(STAGES)),
        st.builds(Reference, names, alias=aliases),
        st.builds(Reference, names, version=st.integers(1, 10**8)),
    )


@pytest.mark.parametrize(
    ("uri", "expected"),
    [
        ("models:/student/pRODUCTION", Reference("student", stage="Production")),
        ("models:/student@Champion", Reference("student", alias="Champion")),
        ("models:/student/007", Reference("student", version=7)),
        ("models:/student/Latest", Reference("student")),
        ("models:/a@b/3", Reference("a@b", version=3)),
        ("models:/埋め込み v2@champion", Reference("埋め込み v2", alias="champion")),
    ],
)
def test_forms(uri, expected):
    assert parse_reference(uri) == expected


@pytest.mark.parametrize(
    "path", ["", "/", "/a", "/a/", "/a@", "/@b", "//a/1", "/a/b/1", "/a/0", "/a/-1", "/a/²", "/a/Prod", "/a@b c", "a/1"]
)
def test_malformed_references_are_refused(path):
    with pytest.raises(InputError, match="is not a model reference"):
        parse_reference(f"models:{path}")


@given(references(names))
def test_a_reference_survives_being_written_out(reference):
    assert parse_reference(str(reference)) == reference


@given(references(st.text("aZ09 ._-é模", min_size=1, max_size=10).filter(str.strip)))
def test_agrees_with_mlflow(reference):
    theirs = _parse_model_uri(str(reference))
    version = theirs.version and int(theirs.version)
    assert Reference(theirs.name, theirs.stage, theirs.alias, version) == reference


@given(st.text() | st.text("/@:a1 \n").map("models:/".__add__))
def test_any_text_parses_or_gets_our_error(text):
    try:
        reference = parse_reference(text)
    except InputError:
        return
    assert parse_reference(str(reference)) == reference
