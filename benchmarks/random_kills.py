"""Kills `podia adapt` at random moments, and checks that it still ends in the files of an unbroken run.

PREFECT_API_URL=... python benchmarks/random_kills.py [--kills 20]
"""

import random
import subprocess
import sys
import time
from pathlib import Path

import cyclopts

from podia.storage.manifest import Manifest
from podia.storage.store import scratch_folder

SHORT = "render.count=220 pairs.count=8 ppd.epochs=2 synthesize.count=120 synthesize.sampling.steps=4 finetune.kimg=0.2"
SHORT += " export.seeds=[0] export.frames=4 evaluate.count=8 evaluate.probe=4 evaluate.shapes=1"
# So short a run would otherwise end before its first checkpoint.
PODIA = "import sys, podia.cli, podia.models.training as t; t.CHECKPOINT_SECONDS = 0.5; sys.exit(podia.cli.main())"


def adapt(store: Path, kill_after: float | None = None) -> float | None:
    """The seconds from the first stage to the end, or None if it was killed."""
    line = [sys.executable, "-c", PODIA, "adapt", "a horse", "--preset=mini", f"--store={store}"]
    line += [f"--set={setting}" for setting in SHORT.split()]
    with subprocess.Popen(line, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        next(text for text in process.stderr or () if text.startswith("render:"))
        started = time.monotonic()
        try:
            if process.wait(kill_after):
                raise SystemExit(process.communicate()[1])
            return time.monotonic() - started
        except subprocess.TimeoutExpired:
            process.kill()
            return None


def digests(store: Path) -> set[tuple[str, str, str]]:
    manifests = (Manifest.model_validate_json(path.read_bytes()) for path in store.glob("*/*/manifest.json"))
    return {(entry.spec.stage, name, file.sha256) for entry in manifests for name, file in entry.files.items()}


def main(kills: int = 20, seed: int = 0) -> None:
    moments, made, survived = random.Random(seed), 0, 0
    with scratch_folder() as folder:
        length = adapt(folder / "unbroken") or 0
        while made < kills:
            store, before = folder / str(made), made
            while adapt(store, moments.uniform(0, length / 3) if made < kills else None) is None:
                made += 1
            survived += (made - before) * (digests(store) == digests(folder / "unbroken"))
            print(f"{survived} of {made} kills survived", flush=True)


if __name__ == "__main__":
    cyclopts.run(main)
