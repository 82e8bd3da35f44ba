"""Loading generators: strict, and never running anything."""

import json
import os
import pickle
import struct

import pytest
import torch
from helpers import tiny_networks
from hypothesis import given
from hypothesis import strategies as st
from reference import read
from safetensors.torch import load_file, save_file

from podia import InputError
from podia.models.eg3d.unpickle import Record, unpickle
from podia.models.files import Snapshot, save_network


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def load_bytes(folder, data):
    (folder / "model.pkl").write_bytes(data)
    return Snapshot(folder / "model.pkl").generator()


@pytest.mark.parametrize("inside_a_tensor", [False, True])
def test_a_foreign_global_is_refused_and_not_run(tmp_path, inside_a_tensor):
    payload = Calls(os.mkdir, str(tmp_path / "ran"))
    if inside_a_tensor:
        payload = Calls(torch.storage._load_from_bytes, pickle.dumps(payload))
    with pytest.raises(InputError, match=r"names '\w+\.mkdir'"):
        load_bytes(tmp_path, pickle.dumps({"G_ema": payload}))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"\xef\xbb\xbf\n<!DOCTYPE html><html>Sign in</html>", "web page"),
        (b"PK\x03\x04", "not a pickle"),
        (pickle.dumps({"D": {}}), "lacks 'G_ema'"),
        (pickle.dumps([1, 2]), "not an EG3D model"),
        (b"\x80\x04N" + pickle.LONG_BINPUT + struct.pack("<I", 2**31) + b".", "damaged"),
        (b"\x80\x04" + pickle.BINBYTES8 + struct.pack("<Q", 2**40) + b".", "cut off"),
    ],
)
def test_files_that_are_not_models_are_named(tmp_path, data, cause):
    with pytest.raises(InputError, match=f"model.pkl.*{cause}"):
        load_bytes(tmp_path, data)


def test_a_cut_off_pickle(tmp_path):
    with pytest.raises(InputError, match="cut off"):
        load_bytes(tmp_path, read("small-shapenet.pkl")[:3_000_000])


SMALL_PICKLE = pickle.dumps({"G_ema": torch.nn.Parameter(torch.arange(6.0).view(2, 3).T)}, 4)


def test_tensors_keep_their_strides():
    assert unpickle(SMALL_PICKLE)["G_ema"].tensor.tolist() == [[0, 3], [1, 4], [2, 5]]


@pytest.mark.parametrize(
    "change", [b"K\x00K\x07" + pickle.SETITEM, b"}\x8c\x01aNs" + pickle.BUILD, b"\x88NN\x87" + pickle.BUILD]
)
def test_a_file_cannot_change_a_tensor_once_it_is_read(change):
    with pytest.raises(InputError, match="damaged"):
        unpickle(pickle.dumps(torch.zeros(3), 3).removesuffix(pickle.STOP) + change + pickle.STOP)


@given(st.integers(0, len(SMALL_PICKLE) - 1), st.binary(max_size=3))
def test_damage_gives_data_or_a_refusal(position, replacement):
    try:
        result = unpickle(SMALL_PICKLE[:position] + replacement + SMALL_PICKLE[position + 1 :])
    except InputError as error:
        assert str(error).startswith("it ")
    else:
        assert isinstance(result, dict | tuple | str | int | bytes | None)


def test_the_architecture_comes_from_the_file_and_survives_saving(tmp_path):
    generator = load_bytes(tmp_path, read("small-datid-cat.pkl"))
    assert (generator.config.render_resolution, generator.config.plane_axes) == (77, ("xy", "xz", "zx"))
    save_network(generator, tmp_path / "saved")
    again = Snapshot(tmp_path / "saved").generator()
    assert again.config == generator.config
    torch.testing.assert_close(again.state_dict(), generator.state_dict(), rtol=0, atol=0)
    assert "backbone.synthesis.b8.conv0.affine.weight" in load_file(tmp_path / "saved" / "generator.safetensors")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"decoder.net.0.bias": None}, "lacks 'decoder.net.0.bias'"),
        ({"decoder.net.0.bias": torch.zeros(3)}, r"decoder.net.0.bias has shape \[3\], not \[8\]"),
        ({"decoder.net.0.bias": torch.full([8], torch.nan)}, "decoder.net.0.bias holds NaN"),
        ({"stranger": torch.zeros(1)}, "stranger"),
    ],
)
def test_a_wrong_tensor_is_named(tmp_path, change, message):
    save_network(tiny_networks()[0], tmp_path)
    tensors = load_file(tmp_path / "generator.safetensors") | change
    save_file(
        {name: value.clone() for name, value in tensors.items() if value is not None},
        tmp_path / "generator.safetensors",
    )
    with pytest.raises(InputError, match=message):
        Snapshot(tmp_path).generator()


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "generator.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(InputError, match="newer podia"):
        Snapshot(tmp_path).generator()


def test_modules_that_share_children_do_not_unfold_without_end():
    module = Record(_parameters={}, _buffers={}, _modules={})
    for _ in range(64):
        module = Record(_parameters={}, _buffers={}, _modules={"a": module, "b": module})
    with pytest.raises(InputError, match="over 2000 modules"):
        list(module.walk())
