import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
from export.model import arguments, model
from support import assert_bits, assert_trees_close, run_python

import xtensor as xt
from xtensor import _pjrt
from xtensor._export import writing

FIXTURE = Path(__file__).with_name("version1.xtr")


@pytest.fixture
def path(tmp_path):
    xt.export(model, *arguments(), path=tmp_path / "model.xtr")
    return tmp_path / "model.xtr"


def test_a_program_gives_what_jit_does_and_so_does_one_of_format_1(path):
    expected = xt.jit(model)(*arguments())
    for file in (path, FIXTURE):
        found = xt.load_program(file)(*arguments())
        assert list(found) == list(expected)
        assert_trees_close(found, expected)
        assert_bits(found["kept"][0], np.float32([3e-45, 5.5, -2]))
        assert_bits(found["kept"][1], [0, 3, -1])
        assert_bits(found["sums"][0], expected["sums"][0])


def test_a_failed_check_names_its_line_and_iteration():
    batch, scale = arguments()
    with pytest.raises(xt.IndexingError, match=r"(?s)9.*model\.py:\d+.*TABLE.*iteration 1"):
        xt.load_program(FIXTURE)(batch | {"ids": np.int32([0, 9, 0])}, scale)["solved"].tolist()
    with pytest.raises(xt.ScalarOverflowError, match="multiply at"):
        xt.load_program(FIXTURE)(batch, 1e300)


@pytest.mark.long
def test_a_process_without_the_source_on_an_older_cpu(tmp_path, rng):
    layer, x = xt.nn.Linear(64, 64, key=xt.random.key(0)), rng.normal(size=(64, 64)).astype(np.float32)
    xt.export(
        lambda given, x: (layer(x), xt.top_k(x, 1), given),
        layer,
        xt.ShapeDtypeStruct(x.shape, x.dtype),
        path=tmp_path / "layer.xtr",
    )
    np.savez(tmp_path / "data.npz", x=x, y=layer(x))
    script = """
        import sys, numpy as np, xtensor as xt
        data = np.load(sys.argv[1] + "/data.npz")
        given = {"weight": np.ones((64, 64), "f"), "bias": np.ones(64, "f")}
        y, best, same = xt.load_program(sys.argv[1] + "/layer.xtr")(given, data["x"])
        xt.testing.assert_close([y, best.values[:, 0], same], [data["y"], data["x"].max(1), given])
    """
    run_python(script, tmp_path, XLA_FLAGS="--xla_cpu_max_isa=AVX")
    assert "avx" not in xt.load_program(tmp_path / "layer.xtr")._lowerings["cpu"].text


@pytest.mark.cuda_compile
def test_the_cuda_part_compiles():
    lowering = xt.load_program(FIXTURE)._lowerings["cuda"]
    assert ".entry" in _pjrt.compile_offline(lowering.text, lowering.options, "sm_90").ptx()


def test_wrong_arguments(path):
    program, (batch, scale) = xt.load_program(path), arguments()
    for call, message in {
        lambda: program(batch): "differ from the exported ones at 1",
        lambda: program({"x": batch["x"]}, scale): r"at 0\.ids",
        lambda: program(
            batch | {"x": np.ones(3, np.int32)}, scale
        ): r"0\.x is int32\[3\], but this was exported for float32\[3\]",
        lambda: program(batch, "2"): "Expected a tensor",
        lambda: xt.jit(program)(batch, scale): "no transform can trace it",
    }.items():
        with pytest.raises(xt.ArgumentError, match=message):
            call()
    xt.export(xt.sin, 1.0, path=path, devices=["cuda"])
    with pytest.raises(xt.DeviceError, match="exported for one device of cuda"):
        xt.load_program(path, "cpu")(1.0)


def test_what_a_file_cannot_hold_is_refused_and_the_old_file_stays(path):
    before = path.read_bytes()
    for function in (lambda x: xt.debug.print("{}", x), lambda x: xt.pure_callback(np.sin, x, x)):
        with pytest.raises(xt.ArgumentError, match=r"calls back into Python at .*test_export"):
            xt.export(function, xt.ones(2), path=path)
    assert path.read_bytes() == before


def rewritten(path, manifest=lambda _: None, arrays=bytes):
    with zipfile.ZipFile(path) as archive:
        fields, data = json.loads(archive.read("record.json")), archive.read("arrays.bin")
    manifest(fields)
    with zipfile.ZipFile(path.with_name("changed.xtr"), "w") as archive:
        archive.writestr("record.json", json.dumps(fields))
        archive.writestr("arrays.bin", arrays(data))
    return path.with_name("changed.xtr")


def test_a_damaged_or_foreign_file_is_refused(path, monkeypatch, capfd):
    changes = [
        ({"manifest": lambda fields: fields["backends"]["cpu"]["options"].update(xla_dump_to="here")}, "xla_dump_to"),
        ({"manifest": lambda fields: fields.update(version=2)}, "Upgrade xtensor"),
        ({"manifest": lambda fields: fields.update(result=0)}, "damaged"),
        ({"arrays": lambda data: data[:40] + bytes(200) + data[240:]}, "damaged"),
    ]
    for change, message in changes:
        with pytest.raises(xt.RecordError, match=rf"\[load_program\].*{message}"):
            xt.load_program(rewritten(path, **change))
    path.write_bytes(path.read_bytes()[:-99])
    with pytest.raises(xt.RecordError, match="damaged"):
        xt.load_program(path)
    serialize = writing.to_artifact
    monkeypatch.setattr(writing, "to_artifact", lambda text: serialize(text.replace("xtensor_sort_by_key", "other")))
    xt.export(model, *arguments(), path=path)
    with pytest.raises(xt.RecordError, match="calls 'other', which is not on the list"):
        xt.load_program(path)
    assert capfd.readouterr().err == ""
