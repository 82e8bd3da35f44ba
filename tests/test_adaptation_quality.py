"""The demo, whole: it fails if adaptation stops working."""

import pytest
import trimesh

import podia


@pytest.mark.quality
@pytest.mark.usefixtures("prefect_server")
def test_the_demo_makes_solid_horses_with_eyes_that_turn_with_the_camera(tmp_path):
    result = podia.adapt("a horse", preset="mini", fast=True, store=tmp_path)
    metrics = result.metrics
    assert metrics["right_species"] >= 0.95 and metrics["yaw_error_deg"] <= 3.5
    assert max(metrics["shape_error"], metrics["shape_missed"]) <= 0.015
    assert metrics["detail"] >= 0.42  # horses with no eyes score 0.31
    assert metrics["relative_diversity"] >= 0.5
    assert metrics["holes"] < 0.5
    assert len(result.meshes) == 6 and all(trimesh.load_mesh(mesh).is_watertight for mesh in result.meshes)
