"""The inverse depth of each source image."""

from collections.abc import Iterable
from functools import cache

from PIL import Image

from podia.models.depth import DepthEstimator, depth_from_pictures, depth_to_pictures
from podia.models.images import stack_pictures, to_pictures
from podia.storage.manifest import Figures
from podia.storage.shards import Row, rows_of
from podia.tasks.job import Job
from podia.tasks.references import Model, Output
from podia.tasks.stage import stage


@stage(version=1, split="shards")
def depth(job: Job, sources: Output, depth_guided: Model) -> Figures:
    """Estimates depth with the MiDaS that the depth-guided model was trained with."""
    estimator = cache(lambda: DepthEstimator(depth_guided.path, job.device))

    def make(ids: range, rows: list[Row]) -> Iterable[Row]:
        return rows_of(depth=depth_to_pictures(estimator()(stack_pictures(row["image"] for row in rows))))

    job.make_rows(sources.row_count, "depth", make, sources=sources)
    job.show(job.first_pictures(sources.files), viewable(job.first_pictures(job.shards, "depth")))
    return {"maps": sources.row_count}


def viewable(depths: Iterable[Image.Image]) -> list[Image.Image]:
    """16-bit depth as ordinary grey pictures."""
    return [to_pictures(2 * depth_from_pictures([picture]).expand(-1, 3, -1, -1) - 1)[0] for picture in depths]
