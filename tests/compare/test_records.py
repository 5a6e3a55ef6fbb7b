import json
import zipfile
from pathlib import Path

import numpy as np
import pytest

import xtensor as xt
from xtensor._records import archive
from xtensor._verdict import fusion, recorded
from xtensor.errors import RecordError

X = np.random.default_rng(0).uniform(0.5, 2, 64).astype(np.float32)
FUSING = xt.Target("cpu", fast_math=xt.FastMath(contract=True))
# Written by the first release. Later ones must open them, so they are never written again.
VERSION_1 = Path(__file__).parent / "records"


def model(x):
    def body(carry, row):
        return carry * row + row, None

    last, _ = xt.scan(body, x[:8], x.reshape(8, 8))
    return {"last": last, "total": xt.sum(x)}


def test_a_record_stands_for_its_side(tmp_path, line_of):
    strict, fused = tmp_path / "new folder" / "strict.xtr", tmp_path / "fused"
    xt.record(model, X, path=strict, device="cpu")
    xt.record(model, X, path=str(fused), device=FUSING)
    assert xt.compare(model, X, on=("reference", strict)).ok
    live = xt.compare(model, X, on=("cpu", FUSING)).first
    assert (live.op, live.lineno, live.iteration) == ("add", line_of(model, "carry * row"), 0)
    for sides in (("cpu", str(fused)), (fused, "reference"), (strict, fused), (strict, FUSING)):
        first = xt.compare(model, X, on=sides).first
        assert (first.op, first.lineno, first.iteration, first.count) == ("add", live.lineno, 0, live.count)


def test_a_wrong_op_on_the_other_machine(tmp_path, plant, monkeypatch):
    def f(x):
        return -x * 2, xt.sum(x) > 1

    x = np.float32([0.25] * 4)
    plant("sum", lambda y, *_: y * (1 + 2**-23))
    xt.record(f, x, path=tmp_path / "rounds")
    plant("negative", lambda y, x: x)
    xt.record(f, x, path=tmp_path / "wrong")
    # Both sides are wrong alike, so that is not where they part.
    plant("sum", lambda y, *_: y * (1 - 2**-23))
    assert xt.compare(f, x, on=(xt.config.device, tmp_path / "wrong")).first.op == "greater"
    monkeypatch.undo()
    first = xt.compare(f, x, on=("cpu", tmp_path / "wrong")).first
    assert (first.op, first.kind, first.count, first.examples[0].inputs) == ("negative", "value", 4, ("0.25",))
    first = xt.compare(f, x, on=("cpu", tmp_path / "rounds")).first
    assert (first.op, first.kind) == ("greater", "rounding")


def test_other_work_is_refused(tmp_path):
    path = tmp_path / "a.xtr"
    xt.record(lambda x: x + 1, X, path=path, device="reference")
    sides = ("reference", path)
    assert xt.compare(lambda y: y + 1, X, on=sides, exact=True).ok
    for function, x in ((lambda x: x + 2, X), (lambda x: x + 1, X[1:]), (lambda x: x + 1, X.astype(np.float64))):
        with pytest.raises(RecordError, match="same computation"):
            xt.compare(function, x, on=sides)
    with pytest.raises(RecordError, match="different inputs"):
        xt.compare(lambda x: x + 1, X * 1.001, on=sides)
    report = xt.compare(lambda x: x + 1, np.nextafter(X, np.float32(9)), on=sides, exact=True)
    assert report.ok
    assert "the recorded ones were used" in str(report)


def test_damage_anywhere_is_an_error_or_harmless(tmp_path):
    path = tmp_path / "a.xtr"
    xt.record(lambda x: x + 1, X[:4], path=path, device="reference")
    whole = path.read_bytes()
    flipped = [whole[:n] + bytes([whole[n] ^ 0x55]) + whole[n + 1 :] for n in range(0, len(whole), 3)]
    refused = 0
    for data in [*flipped, *[whole[:n] for n in range(0, len(whole), 50)], whole.replace(b"\n", b"\r\n") + b"\n"]:
        path.write_bytes(data)
        try:
            assert xt.compare(lambda x: x + 1, X[:4], on=("reference", path), exact=True).ok
        except RecordError as error:
            assert str(path) in str(error)
            refused += 1
    assert refused > len(flipped) / 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "Upgrade xtensor"),
        ({"kind": "conformance"}, "is a conformance record"),
        ({"arrays": [["object", [1]]]}, "damaged"),
        ({"arrays": [["float64", [2**40]]]}, "damaged"),
        ({"sites": []}, "damaged"),
    ],
)
def test_a_manifest_that_is_not_understood(tmp_path, change, message):
    with zipfile.ZipFile(VERSION_1 / "function.xtr") as old, zipfile.ZipFile(tmp_path / "new.xtr", "w") as new:
        new.writestr("record.json", json.dumps(json.loads(old.read("record.json")) | change))
        new.writestr("arrays.bin", old.read("arrays.bin"))
    with pytest.raises(RecordError, match=message):
        xt.compare(model, X, on=("cpu", tmp_path / "new.xtr"))


def test_a_failed_write_keeps_the_old_record(tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    path = tmp_path / "a.xtr"
    path.write_bytes(b"old")
    monkeypatch.setattr(archive.os, "fsync", full_disk)
    with pytest.raises(RecordError, match="No space left"):
        xt.record(lambda x: x + 1, X, path=path, device="reference")
    assert [(p.name, p.read_bytes()) for p in tmp_path.iterdir()] == [("a.xtr", b"old")]
    with pytest.raises(RecordError, match="Cannot write"):
        xt.record(lambda x: x + 1, X, path=tmp_path)


def test_a_version_1_record_of_a_function_opens():
    """Both are of `fori_loop(0, 3, lambda _, y: y * x + 0.3, x)`, on line 3 of model.py."""
    first = xt.compare(model, on=(VERSION_1 / "function_reference.xtr", VERSION_1 / "function.xtr")).first
    assert (first.op, first.filename, first.lineno, first.iteration, first.fused) == ("add", "model.py", 3, 0, True)
    assert first.side == "cpu with fast_math=contract (recorded)"


def test_a_record_keeps_its_demands(tmp_path, plant):
    plant("sum", lambda y, *_: y * (1 + 2**-23))
    x = np.float32([0.25] * 4)
    for exact in (False, True):
        xt.record(xt.sum, x, path=tmp_path / "sum", exact=exact)
        assert xt.compare(xt.sum, x, on=("reference", tmp_path / "sum")).ok is not exact


def test_a_record_keeps_what_could_not_be_checked(tmp_path, monkeypatch):
    def f(x):
        return xt.tanh(x * x - x)

    monkeypatch.setattr(fusion, "_ROUNDS", 0)
    xt.record(f, X, path=tmp_path / "fused", device=FUSING)
    assert xt.compare(f, X, on=("reference", tmp_path / "fused")).first.kind == "unchecked"


def test_a_record_keeps_which_outputs_may_round(tmp_path):
    xt.record(lambda x: (x + 1, xt.sum(x)), X, path=tmp_path / "both", device="reference")
    run = archive.read_record(tmp_path / "both", {recorded.KIND: recorded.read_run})
    assert run.survey(None).rounded == 0b10
