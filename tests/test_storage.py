"""Keys, entries, shards and outside files."""

import hashlib
import json
import re
import threading
import time
import uuid
from functools import partial
from http.server import SimpleHTTPRequestHandler

import numpy as np
import pyarrow.parquet as pq
import pytest
from helpers import serving
from hypothesis import given
from hypothesis import strategies as st
from moto.server import DomainDispatcherApplication, create_backend_app
from PIL import Image
from s3fs import S3FileSystem
from services import s3_environment
from werkzeug.serving import make_server

import podia
from podia import InputError, PodiaError
from podia.storage import sources
from podia.storage.background import in_threads
from podia.storage.keys import key_of
from podia.storage.manifest import Spec
from podia.storage.shards import SHARD_ROWS, read_shard, shard_name, shard_ranges, write_shard
from podia.storage.store import ALWAYS_READ_BELOW, Store, scratch_folder

SPEC = Spec(stage="render", version=1, config={"count": 1})
tables = st.dictionaries(
    st.text(max_size=3), st.one_of(st.integers(), st.text(max_size=3), st.lists(st.integers(), max_size=2))
)


@pytest.fixture(params=["local", "memory"])
def store(request, tmp_path):
    return Store(str(tmp_path / "a [store]*") if request.param == "local" else f"memory://{uuid.uuid4().hex}")


def save(store, content, **options):
    with scratch_folder() as folder:
        (folder / "data").write_bytes(content)
        return store.save(SPEC, folder, **options)


@given(tables, tables)
def test_keys_follow_content_and_not_order(first, second):
    assert key_of(first) == key_of(dict(reversed(first.items())))
    assert (key_of(first) == key_of(second)) == (first == second)


def test_a_key_is_the_hash_of_canonical_json():
    assert key_of({"b": [1, 2.5], "a": "x"}) == hashlib.sha256(b'{"a":"x","b":[1,2.5]}').hexdigest()[:16]
    with pytest.raises(TypeError):
        key_of({"a": print})


def test_an_entry_counts_only_once_its_manifest_is_written(store, tmp_path):
    (tmp_path / "files").mkdir()
    (tmp_path / "files" / "data").write_bytes(b"one")
    store.upload(SPEC.address, tmp_path / "files")
    assert store.find(SPEC) is None
    save(store, b"one")
    assert store.read(store.find(SPEC).files["data"]) == b"one"


@pytest.mark.parametrize("damage", [b"", b"on", b"ONE", None])
@pytest.mark.parametrize("victim", ["data", "manifest"])
def test_damage_is_a_miss_and_is_repaired(store, victim, damage):
    file = save(store, b"one").files["data"]
    path = f"{store.root}/{file.path if victim == 'data' else SPEC.address + '/manifest.json'}"
    store.fs.rm_file(path) if damage is None else store.fs.pipe_file(path, damage)
    assert store.find(SPEC) is None
    save(store, b"two")
    assert store.read(store.find(SPEC).files["data"]) == b"two"


def test_a_large_file_is_read_for_a_hit_only_once_it_has_been_touched(store, monkeypatch):
    content, opened, open_file = bytes(ALWAYS_READ_BELOW), [], store.fs.open
    file = save(store, content).files["data"]
    monkeypatch.setattr(
        store.fs, "open", lambda path, *args, **options: opened.append(path) or open_file(path, *args, **options)
    )
    assert store.is_whole(file) and not opened
    time.sleep(0.02)  # a tick of the file system's clock
    for rewritten, whole in ((content, True), (b"1" + content[1:], False)):
        store.fs.pipe_file(f"{store.root}/{file.path}", rewritten)
        assert store.is_whole(file) == whole


def test_damage_that_left_no_trace_is_found_on_use(store, tmp_path):
    file = save(store, b"one").files["data"].model_copy(update={"sha256": "0" * 64})
    for use in (lambda: store.read(file), lambda: store.download({"data": file}, tmp_path)):
        with pytest.raises(PodiaError, match="is damaged"):
            use()


def test_the_first_attempt_to_finish_wins_unless_replaced(store):
    first = save(store, b"one")
    assert save(store, b"two") == first == store.find(SPEC)
    assert store.read(save(store, b"two", replace=True).files["data"]) == b"two"
    assert store.read(first.files["data"]) == b"one"


def test_removing_takes_a_path_literally(store):
    save(store, b"one")
    store.remove(SPEC.address)
    assert not store.fs.exists(f"{store.root}/{SPEC.address}")


def test_a_manifest_from_the_future_or_with_a_path_outside_is_not_followed(store):
    record, path = save(store, b"one").model_dump(), f"{store.root}/{SPEC.address}/manifest.json"
    store.fs.pipe_file(path, json.dumps(record | {"files": {"../data": record["files"]["data"]}}).encode())
    assert store.find(SPEC) is None
    store.fs.pipe_file(path, json.dumps(record | {"format": 2}).encode())
    with pytest.raises(InputError, match="newer podia"):
        store.find(SPEC)


@given(st.integers(1, 1000), st.integers(0, 500))
def test_shards_cover_the_rows_and_keep_their_ranges(count, more):
    ranges = shard_ranges(count)
    assert [row for rows in ranges for row in rows] == list(range(count))
    assert len({shard_name(rows) for rows in ranges}) == len(ranges)
    assert ranges[: count // SHARD_ROWS] == shard_ranges(count + more)[: count // SHARD_ROWS]


@given(st.integers(0, 99), st.text(max_size=10))
def test_a_shard_gives_back_its_rows_exactly(seed, text):
    random = np.random.default_rng(seed)
    colour, depth = (
        random.integers(256, size=(5, 5, 3), dtype=np.uint8),
        random.integers(2**16, size=(5, 5), dtype=np.uint16),
    )
    row = {
        "image": Image.fromarray(colour),
        "depth": Image.fromarray(depth),
        "text": text,
        "camera": random.random(25).tolist(),
    }
    with scratch_folder() as folder:
        write_shard(folder / "rows.parquet", [row])
        (again,) = read_shard((folder / "rows.parquet").read_bytes())
        schema = pq.read_schema(folder / "rows.parquet")
    assert np.array_equal(again["image"], colour) and np.array_equal(again["depth"], depth)
    assert (again["text"], again["camera"]) == (text, row["camera"])
    assert json.loads(schema.metadata[b"huggingface"])["info"]["features"]["image"] == {"_type": "Image"}


def test_fetching_a_url(tmp_path):
    (tmp_path / "model.pkl").write_bytes(b"weights")
    checksum = hashlib.sha256(b"weights").hexdigest()
    with serving(partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        url = f"{server}/model.pkl"
        assert (
            sources.fetch(url).read_bytes()
            == sources.fetch(f"{url}#sha256={checksum.upper()}").read_bytes()
            == b"weights"
        )
        with pytest.raises(InputError, match=f"has the checksum {checksum}"):
            sources.fetch(f"{url}#sha256=00")
        with pytest.raises(InputError, match=r"other\.pkl: not found"):
            sources.fetch(f"{server}/other.pkl")
        (tmp_path / "model.pkl").write_bytes(b"new weights")
        assert sources.fetch(url).read_bytes() == b"new weights"
    assert sources.fetch(f"{url}#sha256={checksum}").read_bytes() == b"weights"  # with the server gone


def test_fetching_a_folder_from_a_url():
    store = Store(f"memory://{uuid.uuid4().hex}")
    store.fs.pipe({f"{store.root}/unet/config.json": b"{}", f"{store.root}/unet/model.bin": b"a pickle"})
    folder = sources.fetch(store.uri())
    assert [path.relative_to(folder).as_posix() for path in folder.rglob("*.*")] == ["unet/config.json"]
    checksum = sources.digest(folder, parts := {"unet": True})
    assert (sources.fetch(f"{store.uri()}#sha256={checksum}", parts) / "unet" / "config.json").read_bytes() == b"{}"


def test_runs_that_need_one_url_download_it_once_and_say_so(tmp_path, caplog):
    (tmp_path / "model.pkl").write_bytes(b"weights")
    downloads = []

    class Slow(SimpleHTTPRequestHandler):
        def do_GET(self):
            downloads.append(self.path)
            time.sleep(0.3)
            super().do_GET()

    with serving(partial(Slow, directory=tmp_path)) as server, caplog.at_level("INFO", "podia"):
        paths = in_threads(sources.fetch, [f"{server}/model.pkl?token=hunter2"] * 2)
    assert [path.read_bytes() for path in paths] == [b"weights"] * 2 and len(downloads) == 1
    assert f"Downloading {server}/model.pkl" in caplog.messages and "hunter2" not in caplog.text


def test_a_missing_bucket_is_not_created_and_one_prefix_of_a_bucket_is_enough(monkeypatch):
    class OnePrefix(DomainDispatcherApplication):
        """Refuses whatever lies outside team/, as a policy would."""

        def __call__(self, request, respond):
            inside = request["PATH_INFO"].startswith("/shared/team/")
            inside |= bool(re.search("prefix=team(/|%2F)|^delete", request["QUERY_STRING"]))
            if guarded and request["PATH_INFO"].startswith("/shared") and not inside:
                respond("403 Forbidden", [])
                refusal = b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"
                return [] if request["REQUEST_METHOD"] == "HEAD" else [refusal]
            return super().__call__(request, respond)

    server, guarded = make_server("127.0.0.1", 0, OnePrefix(create_backend_app), threaded=True), False
    threading.Thread(target=server.serve_forever, daemon=True).start()
    for name, value in s3_environment(server.server_port).items():
        monkeypatch.setenv(name, value)
    S3FileSystem.clear_instance_cache()
    try:
        (store := Store("s3://shared/team")).fs.mkdir("shared")
        guarded = True
        store.require_readable(), store.require_writable()
        with scratch_folder() as folder:
            (folder / "a").write_bytes(b"data")
            assert store.read(store.save(SPEC, folder).files["a"]) == b"data" and store.find(SPEC)
        assert podia.runs(store.uri()) == [] and podia.prune(store.uri()) == {}
        for url, cause in (("s3://mistyped/team", "no bucket 'mistyped'"), ("s3://shared/other", "Access Denied")):
            for require in (Store(url).require_readable, Store(url).require_writable):
                with pytest.raises(InputError, match=cause):
                    require()
        assert not store.fs.exists("mistyped")
    finally:
        server.shutdown()
        S3FileSystem.clear_instance_cache()
