import json

import pytest

from registry.errors import InputError
from registry.inputs.examples import DataFile
from registry.inputs.speech import built_in_files, find_audio, read_transcripts

ROWS = [("clips/a.wav", "Good morning to you all."), ("clips/b, again.mp3", "Yes"), ("clips/c.flac", "")]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "clips").mkdir()
    for name in [*dict(ROWS), "clips/._a.wav", "clips/notes.txt"]:
        (tmp_path / name).write_text(name)
    return tmp_path


def lines(form, header=None):
    return "\n".join(filter(None, [header, *(form.format(*row) for row in ROWS)]))


LISTS = {
    "list.jsonl": "\n".join(json.dumps({"audio": audio, "text": text}) for audio, text in ROWS),
    "nemo.json": "\n".join(json.dumps({"audio_filepath": audio, "duration": 1, "text": text}) for audio, text in ROWS),
    "metadata.csv": lines('"{}",{}', "file_name,transcription"),
    "common-voice.tsv": lines("f3a9\t{}\t{}\t2", "client_id\tpath\tsentence\tup_votes"),
    "no-header.tsv": lines("{}\t{}"),
    "windows.csv": lines("{1};{0}", "Was gesagt wird;Datei").replace("/", "\\"),
}


@pytest.mark.parametrize("name", LISTS)
def test_lists_as_people_have_them(name, folder):
    (folder / name).write_text(LISTS[name])
    expected = [(folder / audio, text) for audio, text in ROWS]
    found = read_transcripts(DataFile(folder / name))
    assert found.examples == expected
    assert "clips" not in str(found.summary)
    assert find_audio(DataFile(folder / name), 10) == ([audio for audio, _ in expected], 3)


def test_a_folder_plain_lines_and_one_file(folder):
    files = [folder / audio for audio, _ in ROWS]
    (folder / "files.txt").write_text(lines("{}"))
    assert find_audio(DataFile(folder / "clips"), 10) == find_audio(DataFile(folder / "files.txt"), 10) == (files, 3)
    assert find_audio(DataFile(files[0]), 10) == (files[:1], 1)
    some, count = find_audio(DataFile(folder), 2)
    assert (len(some), count) == (2, 3)
    (folder / "files.txt").write_text("\n")
    with pytest.raises(InputError, match="is empty"):
        find_audio(DataFile(folder / "files.txt"), 10)


def test_the_identity_follows_the_audio_and_not_its_path(folder):
    (folder / "list.csv").write_text("audio,text\nclips/a.wav,hello")
    before = read_transcripts(DataFile(folder / "list.csv")).identity
    (folder / "clips/list.csv").write_text("audio,text\na.wav,hello")
    assert read_transcripts(DataFile(folder / "clips/list.csv")).identity == before
    (folder / "clips/a.wav").write_text("other audio")
    assert read_transcripts(DataFile(folder / "list.csv")).identity != before


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("audio,text\nclips/a.wav,hello\nclips/lost.wav,bye", "Line 3 .* names 'clips/lost.wav', which is no file"),
        ("audio,text", "has a header and no rows"),
        ("audio,text\nclips/a.wav,", "all empty"),
        ("clips/a.wav\nclips/c.flac", "needs the columns audio, text"),
        ("audio,text,sentence\nclips/a.wav,one thing,another thing", "--eval-columns AUDIO,TEXT"),
    ],
)
def test_a_bad_list_is_refused_with_the_cause(content, message, folder):
    (folder / "list.csv").write_text(content)
    with pytest.raises(InputError, match=message):
        read_transcripts(DataFile(folder / "list.csv"))


def test_each_built_in_sentence_has_its_small_file():
    files = built_in_files()
    assert len(files) == len((files[0].parent / "sentences.txt").read_text().splitlines())
    assert sum(file.stat().st_size for file in files) < 600_000
