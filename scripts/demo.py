"""`make demo`: export a toy student, promote it, load it by stage and sample from it."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np

import registry

NAME = "student-demo"
PROJECT = Path(__file__).resolve().parent.parent


def main() -> None:
    # Always the embedded store: a toy must not land in a team's registry because of this shell's settings.
    for variable in ("MLFLOW_REGISTRY_URI", "MLFLOW_EXPERIMENT_NAME", "MLFLOW_EXPERIMENT_ID", "MLFLOW_RUN_ID"):
        os.environ.pop(variable, None)
    os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{PROJECT / 'mlflow.db'}"

    run("mlflow run . -e export_student --env-manager local")
    run(f"ortship promote {NAME} {registry.load(f'models:/{NAME}/latest').version} --stage Production")

    uri = f"models:/{NAME}/Production"
    print(f'\n>>> model = registry.load("{uri}")')
    model = registry.load(uri)
    print(f"version {model.version}, variant {model.variant}, on {model.provider}")

    print(">>> mel = registry.Sampler(model).sample(mu, spks, cond, seed=0)")
    random = np.random.default_rng(0)
    mu, cond = random.standard_normal((2, 1, 80, 200), dtype=np.float32)
    mel = registry.Sampler(model).sample(mu, random.standard_normal((1, 80), dtype=np.float32), cond, seed=0)
    print(f"{mel.dtype} {list(mel.shape)}, correlation with mu {np.corrcoef(mel.ravel(), mu.ravel())[0, 1]:.2f}")

    mlflow = shlex.quote(os.path.relpath(Path(sys.executable).with_name("mlflow"), PROJECT))
    print(f"\nTo see the evidence in the MLflow UI, run\n  {mlflow} server --backend-store-uri sqlite:///mlflow.db")
    print(f"and open http://127.0.0.1:5000/#/models/{NAME}/versions/{model.version}")


def run(command: str) -> None:
    print(f"\n$ {command}", flush=True)
    if status := subprocess.run(shlex.split(command), cwd=PROJECT, check=False).returncode:
        sys.exit(status)


if __name__ == "__main__":
    main()
