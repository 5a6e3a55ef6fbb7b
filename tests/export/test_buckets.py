"""Exports with `varying=`."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from export.buckets_model import OPTIONS, features
from support import JitOn, assert_trees_close

import xtensor as xt
from xtensor import _pjrt

FIXTURE = Path(__file__).with_name("version3.xtr")


def ids_of(batch, length):
    return (np.arange(batch * length, dtype=np.int32).reshape(batch, length) % 4) + 2


@pytest.fixture(scope="module", params=["fresh", "version 3"])
def program(request, tmp_path_factory):
    if request.param == "version 3":
        return xt.load_program(FIXTURE)
    path = tmp_path_factory.mktemp("export") / "features.xtr"
    xt.export(features, ids_of(2, 5), 0, path=path, **OPTIONS)
    return xt.load_program(path)


def test_every_size_gives_the_plain_call_s_result_on_any_thread(program):
    sizes = [(batch, length) for batch in (1, 2, 4) for length in (3, 4, 8, 9, 16)]
    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(lambda each: program(ids_of(*each), -1), sizes))
    assert_trees_close(found, [JitOn("reference", features)(ids_of(*each), -1) for each in sizes], 1e-5)
    assert_trees_close(program(xt.asarray(ids_of(3, 5)), 1), features(ids_of(3, 5), 1), 1e-5)


def test_it_says_what_it_takes(program):
    assert program.varying == {"0": ("batch", "length")}
    assert program.buckets == {"batch": (1, 4), "length": (8, 16)}
    assert program.signature.arguments["0"].shape == (4, 16)
    assert program.signature.results["windows"].shape == (4, 7, 2)


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        (ids_of(2, 17), "'length' has length 17, but this was exported for 1 to 16"),
        (ids_of(0, 5), "'batch' has length 0, but this was exported for 1 to 4"),
        (ids_of(2, 2), r"does not take the sizes \{'batch': 2, 'length': 2\}.*ShapeError: \[conv\] A window"),
        (ids_of(2, 5)[0], r"is int32\[5\], but this was exported for int32\[batch,length\]"),
        (ids_of(2, 5) * 1.0, r"is float64\[2,5\], but this was exported for int32\[batch,length\]"),
    ],
)
def test_sizes_that_it_refuses(program, ids, message):
    with pytest.raises(xt.XtensorError, match=message):
        program(ids, 0)


def test_checks_and_debug_nans_go_by_the_true_elements(program):
    with pytest.raises(
        xt.IndexingError, match=r"(?s)Index 6 is out of range for an axis of length 5,.*x\[:, place, 0\]"
    ):
        program(ids_of(2, 5), xt.asarray(np.int64(6)))["picked"].tolist()
    with xt.config.override(debug_nans=True):
        program(ids_of(2, 5), 0)
        with pytest.raises(xt.NonFiniteError, match=r"holds a NaN. It was made by load_program\(features\)"):
            program(ids_of(2, 5) * 0, 0)


def test_the_weights_are_stored_once(tmp_path, rng):
    as_tensor, as_array = xt.asarray(rng.normal(size=(256, 256))), rng.normal(size=(256, 256))
    path = tmp_path / "weights.xtr"
    xt.export(lambda x: x @ as_tensor @ as_array, np.ones((20, 256)), path=path, varying={"x": "rows"})
    program = xt.load_program(path)
    assert program.buckets == {"rows": (1, 2, 4, 8, 16, 32)}
    assert path.stat().st_size < 1.1 * 2 * as_array.nbytes
    assert_trees_close(program(np.ones((3, 256))), np.ones((3, 256)) @ np.asarray(as_tensor) @ as_array, 1e-9)


def test_a_jitted_function_brings_its_own_axes(tmp_path):
    xt.export(xt.jit(features, **OPTIONS), ids_of(2, 5), 0, path=tmp_path / "f.xtr", devices="cpu")
    assert xt.load_program(tmp_path / "f.xtr").buckets == OPTIONS["buckets"]


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda x: x / len(x), {}, r"needs the length n as a number, at .*len\(x\)"),
        (lambda x: x / len(x) if x.shape[0] < 3 else x, {}, "needs the length n as a number"),
        (lambda x: [x] if x.shape[0] < 3 else x, {}, "structure of the result depends"),
        (lambda x: x + xt.ones(3), {}, "do not broadcast"),
        (lambda x: x[4], {"buckets": (2,)}, "No size in the buckets suits"),
        (lambda x: x, {"buckets": range(1, 2000)}, "more than 1024 buckets"),
    ],
)
def test_what_export_refuses_leaves_no_file(function, options, message, tmp_path):
    with pytest.raises(xt.XtensorError, match=message):
        xt.export(function, np.ones(5), path=tmp_path / "f.xtr", varying={"x": "n"}, **{"buckets": (8,)} | options)
    assert not list(tmp_path.iterdir())


@pytest.mark.cuda_compile
def test_its_cuda_programs_compile():
    *_, (part, *_) = xt.load_program(FIXTURE)._program._parts.values()
    lowering = part.program.graph.nodes[0].instruction.op.lowerings["cuda"]
    assert ".entry" in _pjrt.compile_offline(lowering.text, lowering.options, "sm_90").ptx()
