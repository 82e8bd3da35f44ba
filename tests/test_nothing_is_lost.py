"""`prune` and `--out` beside damage, links, other runs and users' own files."""

import json
import os
import threading
import time
from pathlib import Path

import pytest
from test_upkeep import save, spec

import podia
from podia.storage import heartbeats
from podia.storage.destination import Destination
from podia.storage.heartbeats import claim
from podia.storage.manifest import Manifest
from podia.storage.store import Store, scratch_folder
from podia.storage.whole import written_whole


@pytest.fixture
def store(tmp_path):
    return Store(str(tmp_path / "store"))


def write(path, data=b"mine"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(data)
    return Path(path)


def test_prune_in_a_loop_takes_nothing_from_stages_that_finish_beside_it(store, monkeypatch):
    monkeypatch.setattr(heartbeats, "POLL_SECONDS", 0.001)
    done, removed = threading.Event(), []

    def prune():
        while not done.is_set():
            removed.extend(podia.prune(store.uri(), keep_days=0))

    (thread := threading.Thread(target=prune)).start()
    try:
        for number in range(60):
            where = spec("finetune", str(number % 3))
            with claim(store, where.address):
                save(store, where, bytes([number % 2]), replace=True)  # an attempt that was replaced comes back
            assert store.find(where)
            time.sleep(0.01)
    finally:
        done.set()
        thread.join()
    assert removed


def test_prune_spares_a_stage_on_a_machine_whose_clock_is_behind(store):
    save(store, spec("finetune"), b"old")
    with claim(store, spec("finetune").address), scratch_folder() as folder:
        (beat,) = heartbeats.running(store)
        store.write_record(beat.name, beat.model_copy(update={"machine": "far", "latest": time.time() - 3600}))
        write(folder / "data")
        store.upload(spec("finetune").address, folder)
        assert podia.prune(store.uri(), keep_days=0) == {}


@pytest.mark.parametrize("damage", ["empty", "missing", "path", "no files", "spec"])
def test_prune_keeps_the_files_of_a_damaged_manifest_and_says_so(store, damage, caplog):
    weights = save(store, spec("finetune")).files["data"].path
    manifest = Path(store.uri(f"{spec('finetune').address}/manifest.json"))
    text = manifest.read_text()
    manifest.write_text(
        {
            "path": text.replace(weights, f"{weights}x"),
            "no files": json.dumps(json.loads(text) | {"files": {}}),
            "spec": text.replace('"version": 1', '"version": 2'),
        }.get(damage, "")
    )
    if damage == "missing":
        manifest.unlink()
    assert podia.prune(store.uri(), keep_days=0) == {} and f"Kept {manifest.parent}" in caplog.text


def test_prune_leaves_users_files_wherever_they_lie(store, tmp_path):
    replaced = Path(store.uri(save(store, spec("finetune"), b"old").files["data"].path)).parent
    current = Path(store.uri(save(store, spec("finetune"), b"new", replace=True).files["data"].path)).parent
    wedding = write(tmp_path / "home" / "photos" / ("a" * 16) / ("b" * 16) / "wedding.jpg")
    own = [wedding, write(current / "NOTES.md"), write(current / "views" / "a.png"), write(replaced / "NOTES.md")]
    assert podia.prune(store.uri(), keep_days=0) == podia.prune(tmp_path / "home", keep_days=0) == {}
    assert all(path.exists() for path in own)


def test_prune_follows_a_linked_stage_and_knows_stages_with_digits(store, tmp_path):
    shard = save(store, spec("render/shards"))
    store.publish(Manifest(spec=spec("render"), files=shard.files))
    folder = Path(store.uri(spec("render").address))
    folder.rename(tmp_path / "elsewhere")
    folder.symlink_to(tmp_path / "elsewhere")
    replaced = save(store, spec("datid3d"), b"old").files["data"].path
    save(store, spec("datid3d"), b"new", replace=True)
    assert list(podia.prune(store.uri(), keep_days=0)) == [store.uri(replaced)]


def result(store, animal, *meshes):
    names = ["generator/generator.json", *meshes]
    return {name: save(store, spec("export", animal + name), animal.encode()).files["data"] for name in names}


def copy(store, files, out, run, overwrite=False):
    out.mkdir(exist_ok=True)
    (chosen := Destination(out, run, overwrite)).check(store, [])
    chosen.receive(files, store)


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


def test_another_result_is_refused_or_replaced_whole_and_the_same_one_is_copied_again(store, tmp_path):
    out, horse, pig = (
        tmp_path / "out",
        result(store, "horse", "seed0.glb", "seed1.glb"),
        result(store, "pig", "seed0.glb"),
    )
    for run in (None, "horse", "horse"):  # a preview first
        copy(store, horse, out, run)
    write(out / "notes.txt")
    before = contents(out)
    with pytest.raises(podia.InputError, match=r"holds another result.*--overwrite"):
        copy(store, pig, out, "pig")
    assert contents(out) == before
    copy(store, pig, out, "pig", overwrite=True)
    assert contents(out) == {"generator/generator.json": b"pig", "seed0.glb": b"pig", "notes.txt": b"mine"}


@pytest.mark.parametrize("name", ["seed0.glb", "generator/cgnerf.json"])
def test_an_edited_mesh_or_another_kind_of_network_is_not_replaced_unasked(store, tmp_path, name):
    out, horse = tmp_path / "out", result(store, "horse", "seed0.glb")
    copy(store, horse, out, "horse")
    own = write(out / name)
    with pytest.raises(podia.InputError, match=f"holds a {name} that this run did not make"):
        copy(store, horse, out, "horse")
    assert own.read_bytes() == b"mine"
    copy(store, horse, out, "horse", overwrite=True)
    assert contents(out) == dict.fromkeys(horse, b"horse")


def test_nothing_is_written_through_a_link_or_into_a_backup(store, tmp_path):
    out, kept = tmp_path / "out", tmp_path / "kept"
    for name in ("generator.json", "discriminator.json", "seed0.glb", "seed1.glb"):
        write(kept / name)
    out.mkdir()
    (out / "generator").symlink_to(kept)
    (out / "seed0.glb").symlink_to(kept / "seed0.glb")
    os.link(kept / "seed1.glb", out / "seed1.glb")
    copy(store, pig := result(store, "pig", "seed0.glb", "seed1.glb"), out, "pig", overwrite=True)
    assert contents(out) == dict.fromkeys(pig, b"pig") and [*contents(kept).values()] == [b"mine"] * 4


def test_a_damaged_store_or_a_full_disk_leaves_the_good_copy(store, tmp_path):
    out, horse = tmp_path / "out", result(store, "horse", "seed0.glb")
    copy(store, horse, out, "horse")
    write(store.uri(horse["seed0.glb"].path), b"zeros")
    with pytest.raises(podia.PodiaError, match="is damaged"):
        copy(store, horse, out, "horse")
    with pytest.raises(OSError, match="full"), written_whole(out) as partial:
        write(partial / "seed0.glb", b"ho")
        raise OSError("full")
    assert contents(out) == dict.fromkeys(horse, b"horse") and not list(out.glob(".podia-partial*"))


def test_results_never_go_where_the_run_reads(store, tmp_path):
    for out, read in (("store/x", "a"), ("o", "o/generator"), ("photos/out", "photos")):
        with pytest.raises(podia.InputError, match="Choose another"):
            Destination(tmp_path / out, "horse", overwrite=True).check(store, [tmp_path / read])


def test_a_render_replaces_a_link_and_not_its_target(tmp_path):
    (tmp_path / "seed0000.png").symlink_to(kept := write(tmp_path / "kept"))
    (made,) = podia.render("mini", [0], tmp_path)
    assert kept.read_bytes() == b"mine" and made.read_bytes().startswith(b"\x89PNG")
