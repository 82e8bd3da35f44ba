"""The one way to write a user's files: whole, and only then moved into place."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory


@contextmanager
def written_whole(folder: Path) -> Iterator[Path]:
    """Yields an empty folder to write to. If the block succeeds, its files replace those of their names in `folder`.

    A link in the way is replaced too, so nothing is ever written through one, or into a backup's hard link.
    """
    with TemporaryDirectory(prefix=".podia-partial-", dir=folder) as name:
        yield (partial := Path(name))
        for made in sorted(partial.rglob("*")):  # a folder before its files
            place = folder / made.relative_to(partial)
            if place.is_symlink():
                place.unlink()
            if made.is_dir():
                place.mkdir(exist_ok=True)
            else:
                made.replace(place)
