"""Datasets as Parquet shards over fixed row ranges, with images as Hugging Face `datasets` stores them."""

import io
import json
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

SHARD_ROWS = 100

Row = dict[str, Any]  # pictures and plain values
_IMAGE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])


def shard_ranges(count: int) -> list[range]:
    return [range(start, min(start + SHARD_ROWS, count)) for start in range(0, count, SHARD_ROWS)]


def shard_name(rows: range, series: str = "rows") -> str:
    """Names the shard that holds the first of `rows`."""
    return f"{series}-{rows.start // SHARD_ROWS:05d}.parquet"


def encode_picture(picture: Image.Image, form: str = "PNG", **options: Any) -> bytes:
    buffer = io.BytesIO()
    picture.save(buffer, form, **options)
    return buffer.getvalue()


def decode_picture(data: bytes) -> Image.Image:
    return Image.open(io.BytesIO(data), formats=["PNG"])


def write_shard(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    rows = list(rows)
    columns: dict[str, Any] = {name: [row[name] for row in rows] for name in rows[0]}
    images = [name for name, value in rows[0].items() if isinstance(value, Image.Image)]
    with ThreadPoolExecutor() as pool:
        for name in images:
            encoded = pool.map(lambda picture: encode_picture(picture, compress_level=1), columns[name])
            columns[name] = pa.array([{"bytes": data, "path": None} for data in encoded], _IMAGE)
    features = {name: {"_type": "Image"} for name in images}
    pq.write_table(pa.table(columns, metadata={"huggingface": json.dumps({"info": {"features": features}})}), path)


def read_shard(data: bytes) -> list[Row]:
    """A picture's pixels are decoded when first used."""
    table = pq.ParquetFile(pa.BufferReader(data)).read()
    images = [field.name for field in table.schema if field.type == _IMAGE]
    return [row | {name: decode_picture(row[name]["bytes"]) for name in images} for row in table.to_pylist()]
