import pytest

from registry.storage.credentials import redact


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("at https://ann:s3cret@host:5000/api failed", "at https://host:5000/api failed"),
        ("postgresql+psycopg2://ann:p@ss@db/mlflow", "postgresql+psycopg2://db/mlflow"),
        ("postgresql://ann:a/b@db/mlflow", "postgresql://db/mlflow"),
        ("https://token@host/", "https://host/"),
        ("'https://s3/b/k?X-Amz-Signature=abc&x=1' expired", "'https://s3/b/k' expired"),
        ("http://host:5000/models:/student@champion", "http://host:5000/models:/student@champion"),
    ],
)
def test_urls_lose_their_secrets(text, expected):
    assert redact(text) == expected


def test_known_secrets_go_wherever_they_stand(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "t0ken")
    text = "Bearer t0ken was refused, and so was 'p w' for http://ann:p w@host"
    assert redact(text, "http://ann:p w@host") == "Bearer *** was refused, and so was '***' for http://host"
