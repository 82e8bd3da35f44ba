"""The flow that puts finished evaluations side by side."""

from typing import Any

from prefect import flow

from podia.tasks.compare import compare
from podia.tasks.references import Output, Run


@flow(name="compare", flow_run_name="compare", persist_result=False)
def compare_evaluations(run: Run, rows: list[dict[str, Any]], evaluations: list[Output]) -> list[Output]:
    files = {f"{row}/{name}": file for row, output in enumerate(evaluations) for name, file in output.files.items()}
    licences = tuple(sorted({licence for output in evaluations for licence in output.licences}))
    return [compare(run, rows, Output(name="samples", status="cached", files=files, licences=licences))]
