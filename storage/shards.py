"""Datasets as Parquet shards over fixed row ranges, with images as Hugging Face `datasets` stores them."""

import io
import json
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from podia.storage.background import in_threads

SHARD_ROWS = 100

Row = dict[str, Any]  # pictures and plain values
_QUICK_PNG: dict[str, Any] = {"compress_level": 1, "compress_type": zlib.Z_RLE}
_IMAGE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])


def shard_ranges(count: int) -> list[range]:
    return [range(start, min(start + SHARD_ROWS, count)) for start in range(0, count, SHARD_ROWS)]


def shard_name(rows: range, series: str = "rows") -> str:
    """Names the shard that holds the first of `rows`."""
    return f"{series}-{rows.start // SHARD_ROWS:05d}.parquet"


def rows_of(**columns: Iterable[Any]) -> Iterator[Row]:
    """Reads each column only as the rows are read."""
    return (dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True))


def encode_picture(picture: Image.Image, form: str = "PNG", **options: Any) -> bytes:
    buffer = io.BytesIO()
    picture.save(buffer, form, **options)
    return buffer.getvalue()


def decode_picture(data: bytes) -> Image.Image:
    picture = Image.open(io.BytesIO(data), formats=["PNG"])
    picture.load()
    return picture


def write_shard(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    rows = list(rows)
    columns: dict[str, Any] = {name: [row[name] for row in rows] for name in rows[0]}
    images = [name for name, value in rows[0].items() if isinstance(value, Image.Image)]
    for name in images:
        encoded = in_threads(lambda picture: encode_picture(picture, **_QUICK_PNG), columns[name])
        columns[name] = pa.array([{"bytes": data, "path": None} for data in encoded], _IMAGE)
    features = {name: {"_type": "Image"} for name in images}
    table = pa.table(columns, metadata={"huggingface": json.dumps({"info": {"features": features}})})
    pq.write_table(table, path, compression="none", use_dictionary=False)  # nearly all of it is PNG already


def read_shard(data: bytes, count: int = SHARD_ROWS) -> list[Row]:
    table = pq.ParquetFile(pa.BufferReader(data)).read()[:count]
    images = [field.name for field in table.schema if field.type == _IMAGE]
    return in_threads(
        lambda row: row | {name: decode_picture(row[name]["bytes"]) for name in images}, table.to_pylist()
    )
