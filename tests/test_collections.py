"""Photos, labels and captions as people save them."""

import json
import zipfile

import numpy as np
import pytest
from PIL import Image

from podia import InputError
from podia.models.cameras import Rig
from podia.storage.collections import Collection
from podia.storage.photos import read_photo
from podia.storage.shards import encode_picture, read_shard
from podia.storage.store import Store
from podia.tasks.dataset import DatasetConfig, dataset, locate_pictures
from podia.tasks.job import Job
from podia.tasks.references import Run

PHOTO = Image.fromarray(
    np.kron([[[200, 60, 40], [255, 255, 255]], [[30, 90, 160], [90, 90, 90]]], np.ones((32, 48, 1))).astype("uint8")
)
GREY, CAMERA = PHOTO.convert("L"), Rig().cameras(20, -5)[0].tolist()


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return encode_picture(PHOTO.rotate(90, expand=True), "JPEG", exif=exif, quality=98)


def see_through():
    pixels = np.array(PHOTO.convert("RGBA"))
    pixels[:32, 48:] = 0
    return encode_picture(Image.fromarray(pixels))


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (turned(), PHOTO),
        (see_through(), PHOTO),
        (encode_picture(PHOTO.convert("CMYK"), "JPEG", quality=98), PHOTO),
        (encode_picture(PHOTO.quantize(), "GIF"), PHOTO),
        (encode_picture(PHOTO, "WEBP", lossless=True), PHOTO),
        (encode_picture(GREY), GREY),
        *((encode_picture(Image.fromarray(np.asarray(GREY, np.uint16) * 257), form), GREY) for form in ("PNG", "TIFF")),
    ],
    ids=["exif", "rgba", "cmyk", "palette", "webp", "grey", "16-bit png", "16-bit tiff"],
)
def test_a_photo_in_any_ordinary_form_is_the_same_photo(data, expected):
    assert np.abs(np.asarray(read_photo(data, "x"), int) - np.asarray(expected.convert("RGB"))).mean() < 2


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "not a picture"),
        (turned()[:-300], "cut off"),
        (encode_picture(Image.new("1", (9000, 9000))), "pixels, which is the limit"),
    ],
    ids=["empty", "cut", "huge"],
)
def test_an_unusable_photo_is_named(data, message):
    with pytest.raises(InputError, match=f"me.jpg .*{message}"):
        read_photo(data, "me.jpg")


def zipped(tmp_path, files):
    with zipfile.ZipFile(tmp_path / "set.zip", "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return tmp_path / "set.zip"


def imported(path, **config):
    store = Store(str(path.parent / "store"))
    made = dataset.alone(
        Job, Run(store=store.uri(), device="cpu"), DatasetConfig(**config), locate_pictures(str(path), store)
    )
    return made.figures, read_shard(store.read(made.files["rows-00000.parquet"]))


SQUARE = encode_picture(PHOTO.resize((563, 563)), "JPEG")


def test_real_labels_are_strings_a_little_off_orthonormal_in_a_zipped_folder(tmp_path):
    rough = [f"{x + 0.01 * (index in (1, 6)):.6f}" for index, x in enumerate(CAMERA)]
    labels = json.dumps({"labels": [["Sub\\A.jpg", rough], ["gone.jpg", rough]]}, indent=1).replace("\n", "\r\n")
    files = {
        "set/Dataset.JSON": labels.encode("utf-8-sig"),
        "set/sub/a.JPG": SQUARE,
        "__MACOSX/set/._a.jpg": b"",
        "set/.DS_Store": b"",
    }
    _, (row,) = imported(zipped(tmp_path, files))
    assert row["camera"] == list(map(float, rough)) and row["image"].size == (563, 563)
    assert (row["yaw"], row["pitch"]) == pytest.approx((20, -5), abs=0.01)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"dataset.json": json.dumps({"labels": [["b.jpg", CAMERA]]})}, "no camera for 1 pictures, such as 'a.jpg'"),
        ({"dataset.json": json.dumps({"labels": [["a.jpg", CAMERA[:16]]]})}, "'a.jpg' has 16 numbers"),
        ({"dataset.json": json.dumps({"labels": [["a.jpg", 3]]})}, "is not .*25 numbers"),
        ({"dataset.json": "{"}, "is not .*labels"),
        ({"b.png": b"junk"}, "'b.png' is not a picture"),
        ({"a.txt": "é".encode("latin-1")}, "'a.txt' is not UTF-8"),
        ({"metadata.csv": "name,text\na.jpg,cat"}, "no column headed 'file_name'"),
        ({"metadata.csv": "file_name,text\nz.jpg,cat"}, "names none of its pictures"),
    ],
)
def test_a_faulty_collection_names_the_cause(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        imported(zipped(tmp_path, {"a.jpg": SQUARE} | files))


def test_captions_and_groups_come_from_a_table_or_from_beside_each_picture(tmp_path):
    table = 'Birds\r\nFile_Name;Caption;Species\r\n\r\nx/a.jpg;"red; small";Wren\r\nx/b.jpg;;wren\r\n'.encode(
        "utf-8-sig"
    )
    files = {
        "metadata.csv": table,
        "x/a.jpg": SQUARE,
        "x/b.jpg": SQUARE,
        "x/b.txt": "one\r\n\r\ntwo\r\n".encode("utf-8-sig"),
    }
    details = Collection(zipped(tmp_path, files)).details("species").values()
    assert [(row["text"], row["group"]) for row in details] == [("red; small", "wren"), ("one\ntwo", "wren")]
    assert Collection(zipped(tmp_path, files)).details("folder")["x/a.jpg"]["group"] == "x"


def test_unreadable_pictures_can_be_left_out_by_name(tmp_path):
    figures, rows = imported(
        zipped(tmp_path, {"a.jpg": SQUARE[:900], "b.png": encode_picture(PHOTO)}), skip_unreadable=True
    )
    assert [row["image"].size for row in rows] == [(64, 64)] and "'a.jpg' is cut off" in figures["left_out"][0]
