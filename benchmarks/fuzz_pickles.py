"""Damages EG3D pickles at random, under a cap on memory. Each must load, or be refused in one line.

python benchmarks/fuzz_pickles.py [--minutes 10] [--gibibytes 2]
"""

import lzma
import pickletools
import random
import resource
import signal
import tempfile
import time
import warnings
from collections import Counter
from pathlib import Path

import cyclopts
import psutil

from podia.errors import InputError
from podia.models.files import Snapshot

SAMPLES = Path(__file__).parents[1] / "tests" / "data" / "eg3d"
LONGEST_LOAD = 20  # seconds
NUMBERS = (
    b"K\x00",
    b"K\xff",
    b"J\xff\xff\xff\xff",
    b"J\xff\xff\xff\x7f",
    b"G\x7f\xf8" + bytes(6),
    b"N",
    b"\x88",
    b")",
    b"}",
)


def operations(data: bytes) -> list[bytes]:
    """Without the frames, whose lengths a change would only make wrong."""
    listed = list(pickletools.genops(data))
    ends = [position for _, _, position in listed[1:]] + [len(data)]
    return [data[start:end] for (code, _, start), end in zip(listed, ends, strict=True) if code.name != "FRAME"]


def damaged(parts: list[bytes], rng: random.Random) -> bytes:
    """Most changes keep the pickle well formed, so that they reach the code that reads the model."""
    parts = list(parts)
    for at in (rng.randrange(1, len(parts)) for _ in range(rng.choice((1, 1, 2, 8)))):
        byte = rng.randrange(min(len(parts[at]), 400) or 1)
        flipped = parts[at][:byte] + rng.randbytes(1) + parts[at][byte + 1 :]
        parts[at] = rng.choice((rng.choice(NUMBERS), rng.choice(NUMBERS), rng.choice(parts), flipped, b""))
    return b"".join(parts)


def main(minutes: float = 10, gibibytes: float = 2, seed: int = 0) -> None:
    samples = [operations(lzma.decompress(path.read_bytes())) for path in sorted(SAMPLES.glob("*.pkl.xz"))]
    cap = psutil.Process().memory_info().vms + int(gibibytes * 2**30)
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    rng, outcomes, end = random.Random(seed), Counter[str](), time.monotonic() + 60 * minutes
    with tempfile.NamedTemporaryFile(suffix=".pkl") as file, warnings.catch_warnings(record=True) as warned:
        while time.monotonic() < end:
            (path := Path(file.name)).write_bytes(damaged(rng.choice(samples), rng))
            signal.alarm(LONGEST_LOAD)  # which ends the process
            try:
                (snapshot := Snapshot(path)).generator(), snapshot.discriminator()
                outcomes["loaded"] += 1
            except InputError as error:
                unclear = "\n" in str(error) or isinstance(error.__cause__.__cause__, MemoryError)
                outcomes[f"UNCLEAR: {error}" if unclear else "refused"] += 1
            except Exception as error:
                outcomes[f"CRASHED: {error!r:.200}"] += 1
    outcomes.update(f"WARNED: {warning.message!s:.200}" for warning in warned)
    print(*(f"{count:7} {outcome}" for outcome, count in outcomes.most_common()), sep="\n")
    raise SystemExit(bool(outcomes.keys() - {"loaded", "refused"}))


if __name__ == "__main__":
    cyclopts.run(main)
