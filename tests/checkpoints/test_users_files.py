"""Files as users have them: read-only, private, sharded, damaged, or not there at all."""

import json
import zipfile

import numpy as np
import pytest
from safetensors.numpy import save_file

import xtensor as xt
from xtensor._cli.main import main
from xtensor.errors import CheckpointError, RecordError

WRITERS = [lambda path: xt.save(path, {"w": xt.ones(2)}), lambda path: xt.record(xt.sin, xt.ones(2), path=path)]


def test_no_flipped_bit_of_the_header_changes_what_loads(tmp_path):
    xt.save(path := tmp_path / "m", {"step": 500, "w": np.ones(2)}, {"seed": 7})
    good = path.read_bytes()
    for n in range(len(good)):
        path.write_bytes(good[:n] + bytes([good[n] ^ 1 << n % 8]) + good[n + 1 :])
        try:
            found = xt.load(path)
        except CheckpointError:
            continue
        assert (found["step"], found["w"].tolist(), xt.load_metadata(path)) == (500, [1, 1], {"seed": 7})


@pytest.mark.parametrize("write", WRITERS)
def test_permissions_and_the_home_folder(write, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write("~/m")
    (tmp_path / "m").chmod(0o600)
    write("~/m")
    assert (tmp_path / "m").stat().st_mode & 0o777 == 0o600
    (tmp_path / "m").chmod(0o444)
    with pytest.raises((CheckpointError, RecordError), match="read-only"):
        write("~/m")


def test_a_report_never_replaces_a_record(tmp_path, capsys):
    for side in "AB":
        WRITERS[1](tmp_path / side / "r.xtr")
    assert main(["diff", str(tmp_path / "A"), str(tmp_path / "B"), "--html", str(tmp_path / "A" / "r.xtr")]) == 2
    assert "another file" in capsys.readouterr().err and zipfile.is_zipfile(tmp_path / "A" / "r.xtr")


@pytest.mark.parametrize("member", ["record.json", "arrays.bin"])
def test_a_record_that_unpacks_to_far_more_than_it_declares(member, tmp_path):
    WRITERS[1](tmp_path / "good.xtr")
    with zipfile.ZipFile(tmp_path / "good.xtr") as good, zipfile.ZipFile(tmp_path / "bad.xtr", "w", 8) as bad:
        for name in good.namelist():
            bad.writestr(name, good.read(name) + b" " * 40_000_000 * (name == member))
    with pytest.raises(RecordError, match=r"would unpack to|listed size"):
        xt.compare(xt.sin, xt.ones(2), on=("cpu", tmp_path / "bad.xtr"))


def test_an_index_loads_all_its_shards(tmp_path):
    save_file({"a": np.ones(2)}, tmp_path / "1.safetensors")
    save_file({"b": np.zeros(1)}, tmp_path / "2.safetensors")
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}))
    assert {name: x.tolist() for name, x in xt.load(index).items()} == {"a": [1, 1], "b": [0]}
    for shard, message in (("../1.safetensors", "beside the index"), ("2.safetensors", "does not hold")):
        index.write_text(json.dumps({"weight_map": {"a": shard}}))
        with pytest.raises(CheckpointError, match=message):
            xt.load(index)


def test_a_git_lfs_pointer_is_named(tmp_path):
    (tmp_path / "m").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    with pytest.raises(CheckpointError, match="git lfs pull"):
        xt.load(tmp_path / "m")
