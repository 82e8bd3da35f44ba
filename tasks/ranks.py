"""A training stage on several devices of this machine: each further rank runs the same stage in its own process."""

import os
import pickle
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from subprocess import PIPE, Popen

import torch
import torch.distributed as distributed

from podia.errors import PodiaError
from podia.models.team import ALONE, Team
from podia.storage.store import scratch_folder

Follow = Callable[[torch.device, Team], object]


@contextmanager
def leading(devices: list[torch.device], follow: Follow) -> Iterator[Team]:
    """Makes this process rank 0. The others call `follow`, and end when the block or this process does."""
    if len(devices) == 1:
        yield ALONE
        return
    with scratch_folder() as folder, ExitStack() as cleanup:
        threads = max(1, torch.get_num_threads() // len(devices))
        cleanup.callback(torch.set_num_threads, torch.get_num_threads())
        cleanup.callback(_leave)  # after the others have gone, so that none is still waiting for this one
        followers = []
        for rank, device in enumerate(devices[1:], 1):
            # In its own session, so that Ctrl-C reaches only the rank that saves checkpoints.
            follower = Popen([sys.executable, "-P", "-m", __name__], stdin=PIPE, stdout=PIPE, start_new_session=True)
            cleanup.enter_context(follower)
            assert follower.stdin and follower.stdout
            pickle.dump((follow, device, Team(rank, len(devices)), folder / "meeting", threads), follower.stdin)
            follower.stdin.flush()
            followers.append(follower.stdout)
        if not all(output.readline() for output in followers):
            raise PodiaError("A training rank could not start, for the reason above.")
        _join(devices[0], team := Team(0, len(devices)), folder / "meeting", threads)
        yield team


def _join(device: torch.device, team: Team, meeting: Path, threads: int) -> None:
    for library in ("GLOO", "NCCL"):
        os.environ.setdefault(f"{library}_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.set_num_threads(threads)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    backend = distributed.get_default_backend_for_device(device)
    distributed.init_process_group(backend, meeting.as_uri(), rank=team.rank, world_size=team.size)


def _leave() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()


def _follow() -> None:
    follow, device, team, *rest = pickle.load(sys.stdin.buffer)  # from the process that started this one
    threading.Thread(target=lambda: (os.read(0, 1), os._exit(0)), daemon=True).start()
    print("ready", flush=True)
    _join(device, team, *rest)
    follow(device, team)


if __name__ == "__main__":
    _follow()
