"""The flow that brings a user's pictures into the store."""

from prefect import flow

from podia.tasks.dataset import DatasetConfig, dataset
from podia.tasks.references import Model, Output, Run


@flow(name="import", flow_run_name="{pictures.path.name}", persist_result=False)
def import_pictures(run: Run, pictures: Model) -> list[Output]:
    return [dataset(run, DatasetConfig(), pictures)]
