"""Prefect flows: wiring only."""

import podia.tasks  # noqa: F401  (turns Prefect's telemetry off before a flow imports it)
