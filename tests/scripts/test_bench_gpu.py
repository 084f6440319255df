import pytest

from tests.support.encoders import write_encoder

pytestmark = pytest.mark.slow


def test_the_dry_run_times_every_path_but_the_engines_and_all_give_torchs_answers(tmp_path, capsys, monkeypatch):
    from scripts.bench import gpu

    monkeypatch.setattr("registry.measuring.timer._TURN_SECONDS", 0)
    gpu.main(["--dry-run", "--rounds", "1", "--model", str(write_encoder(tmp_path / "tiny", layers=1))])
    lines = capsys.readouterr().out.splitlines()
    rows = [line.strip("| ").split(" | ") for line in lines if line.startswith("| ") and "Relative L2" not in line]
    errors = [float(row[-1]) for row in rows if "engine" not in row[0]]
    assert len(errors) == 6 + 6 + 6, lines
    assert max(errors) < 0.01
    assert sum("ortship engine-fp16" in line for line in lines) == 3


def test_without_a_gpu_it_says_so_at_once(monkeypatch):
    from scripts.bench import gpu

    monkeypatch.setattr(gpu, "torch_gpu", lambda: None)
    with pytest.raises(SystemExit, match="needs an NVIDIA GPU"):
        gpu.main([])
