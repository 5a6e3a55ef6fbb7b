import collections
import dataclasses
import functools
import json
import threading
import zipfile
from pathlib import Path

import numpy as np
import pytest
from export.model import TABLE, Network, apply, arguments, model, network
from support import assert_bits, assert_trees_close, run_python

import xtensor as xt
from xtensor import _pjrt
from xtensor._core import program as programs
from xtensor._export import writing
from xtensor._export.statics import describe
from xtensor._records.archive import StoredArrays

FIXTURE = Path(__file__).with_name("version1.xtr")
FIXTURE_2 = Path(__file__).with_name("version2.xtr")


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
    assert "avx" not in xt.load_program(tmp_path / "layer.xtr")._program.lowerings["cpu"].text


@pytest.mark.cuda_compile
def test_the_cuda_part_compiles():
    lowering = xt.load_program(FIXTURE)._program.lowerings["cuda"]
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
        ({"manifest": lambda fields: fields.update(version=4)}, "Upgrade xtensor"),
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


def test_a_stray_array_is_refused_before_anything_is_unpacked(path, monkeypatch):
    stray = rewritten(path, lambda fields: fields["arrays"].append(["uint8", [600]]), lambda data: data + bytes(600))
    monkeypatch.setattr(StoredArrays, "unpack", lambda self: pytest.fail("unpacked"))
    with pytest.raises(xt.RecordError, match=r"has 4 arrays, where its program needs 3"):
        xt.load_program(stray)


@pytest.fixture(params=["fresh", "version 2"])
def exported_network(request, tmp_path):
    if request.param == "version 2":
        return xt.load_program(FIXTURE_2)
    xt.export(apply, *network(), path=tmp_path / "network.xtr", devices="cpu")
    return xt.load_program(tmp_path / "network.xtr")


def changed(module, **attributes):
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


def test_static_attributes_are_part_of_the_signature(exported_network):
    net, ids = network()
    np.testing.assert_allclose(exported_network(net, ids), np.tanh(TABLE[ids]) ** 2 + TABLE[0], atol=1e-6)
    dropout = net.layers[1]
    others = {
        r"0\.layers\.1\.training: True here, but False at export": Network(),
        r"0\.power: 2\.0 here, but 2 at": changed(network()[0], power=2.0),
        r"0\.extra: 1 here, but absent": changed(network()[0], extra=1),
        r"0\.layers\.0: sin here, but tanh": changed(network()[0], layers=[xt.sin, dropout]),
        r"class of 0\.layers\.2: Dropout here, but absent": changed(network()[0], layers=[xt.tanh, dropout, dropout]),
        r"class of 0: Other here, but Network": xt.nn.inference(type("Other", (Network,), {})()),
        r"class of 0\.more: Dropout here": {"table": net.table, "more": dropout},
    }
    for message, other in others.items():
        with pytest.raises(xt.ArgumentError, match=message):
            exported_network(other, ids)
    net.power = 3  # after a call that was accepted
    with pytest.raises(xt.ArgumentError, match="power: 3"):
        exported_network(net, ids)


def test_the_static_fields_of_a_registered_class_are_too(tmp_path):
    @xt.tree.register_dataclass
    @dataclasses.dataclass
    class Scaled:
        x: object
        by: int = dataclasses.field(metadata={"static": True})

    xt.export(lambda s: s.x * s.by, Scaled(1.0, 2), path=tmp_path / "scaled.xtr", devices="cpu")
    program = xt.load_program(tmp_path / "scaled.xtr")
    assert program(Scaled(3.0, 2)).item() == 6
    with pytest.raises(xt.ArgumentError, match=r"static fields of 0: \(5\) here, but \(2\)"):
        program(Scaled(3.0, 5))


def test_static_values_are_told_apart_by_what_they_hold_and_not_by_where_they_are():
    class Options:
        def __init__(self, n):
            self.n = n
            self.loop = self

        def method(self):
            pass

    def values(n):
        return [
            n, (n,), frozenset([n, "a"]), {"k": n}, Options(n), Options(n).method, functools.partial(round, ndigits=n),
            lambda: n, lambda m=n: m, lambda *, m=n: m, xt.jit(lambda: n), [lambda x: x * 2, lambda x: x * 3][n],
            [xt.float16, xt.float32][n], [xt.nn.gelu, xt.nn.relu][n], [int, float][n], [np.sin, np.cos][n],
        ]  # fmt: skip

    first, again, other = values(0), values(0), values(1)
    assert list(map(describe, first)) == list(map(describe, again))
    assert [a for a, b in zip(first, other) if describe(a) == describe(b)] == []


def test_weights_as_load_returns_them(tmp_path):
    layers = [xt.nn.Linear(2, 2, key=xt.random.key(n)) for n in range(11)]  # "10" sorts before "2"
    x = xt.ones(2)

    def chain(layers, x):
        return functools.reduce(lambda x, layer: layer(x), layers, x)

    xt.export(chain, layers, x, path=tmp_path / "chain.xtr", devices="cpu")
    xt.save(tmp_path / "weights.safetensors", layers)
    program, weights = xt.load_program(tmp_path / "chain.xtr"), xt.load(tmp_path / "weights.safetensors")
    assert_bits(program(weights, x), program(layers, x))
    assert_trees_close(program(weights, x), chain(layers, x))
    with pytest.raises(xt.ArgumentError, match=r"at 0\.3\.bias, which is missing \(they have 0\.3\.bais\)"):
        program({name.replace("3.bias", "3.bais"): value for name, value in weights.items()}, x)
    with pytest.raises(xt.ArgumentError, match=r"at 0\.more, which the export does not have"):
        program(weights | {"more": x}, x)
    with pytest.raises(xt.ArgumentError, match="names read alike"):
        program(weights | {"3": {"bias": x}}, x)


def test_a_program_shows_its_signature(exported_network):
    signature = exported_network.signature
    assert signature.arguments == {
        "0.table": xt.ShapeDtypeStruct((4, 3), "float32"),
        "1": xt.ShapeDtypeStruct(2, "int32"),
    }
    assert signature.results == xt.ShapeDtypeStruct((2, 3), "float32")
    assert {"0": "Network", "0.power": "2", "0.layers.1.training": "False"}.items() <= signature.static.items()
    assert "1: int32[2], giving float32[2,3]" in repr(exported_network)


def test_the_debugging_settings_hold(tmp_path):
    x, index = np.float32([4, 9]), np.int32([0, 1])
    xt.export(lambda x, index: xt.sqrt(x)[index], x, index, path=tmp_path / "root.xtr", devices="cpu")
    program = xt.load_program(tmp_path / "root.xtr")
    assert np.isnan(program(-x, index)).all()
    with xt.config.override(debug_nans=True):
        assert program(x, index).tolist() == [2, 3]
        with pytest.raises(xt.NonFiniteError, match=r"(?s)made by load_program\(<lambda>\) at .*root\.xtr"):
            program(-x, index)
        with pytest.raises(xt.NonFiniteError, match=r"already in the argument arguments\['0'\]"):
            program(x * np.nan, index)
    with xt.config.override(debug_infs=True), pytest.raises(xt.NonFiniteError, match="an infinity"):
        program(x * np.inf, index)
    with xt.config.override(checks=True), pytest.raises(IndexError, match="Index 2"):
        program(x, index + 1)


def test_threads_that_make_the_first_call_together_compile_once(monkeypatch):
    program, together = xt.load_program(FIXTURE_2), threading.Barrier(6)
    compile_lowering, compiled, results = programs.compile_lowering, [], []
    given = network()

    def counting(*arguments):
        compiled.append(arguments)
        threading.Event().wait(0.05)  # lets the others get this far
        return compile_lowering(*arguments)

    def call():
        together.wait()
        results.append(program(*given).tolist())

    monkeypatch.setattr(programs, "compile_lowering", counting)
    threads = [threading.Thread(target=call) for _ in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(compiled) == 1 and results == results[:1] * 6


def test_float0_and_functions_without_arguments_or_results(tmp_path):
    file = tmp_path / "f.xtr"
    nothing = xt.grad(lambda n: n * 1.0, allow_int=True)(xt.asarray([1]).sum())
    xt.export(lambda z, x, n: (z, x * n, nothing), nothing, np.int8([3]), 2, path=file, devices="cpu")
    for debug_nans in (False, True):
        with xt.config.override(debug_nans=debug_nans):
            first, product, last = xt.load_program(file)(nothing, np.int8([3]), 5)
        assert (first.dtype, product.tolist(), last.dtype) == (xt.float0, [15], xt.float0)
    with pytest.raises(xt.ScalarOverflowError):
        xt.load_program(file)(nothing, np.int8([3]), 500)
    for function, expected in ((lambda: xt.arange(2), "[0, 1]"), (lambda: None, "None")):
        xt.export(function, path=file, devices="cpu")
        program = xt.load_program(file)
        assert [str(xt.tree.map(xt.Tensor.tolist, program())) for _ in range(3)] == [expected] * 3


def cpu_part(fields):
    return fields["backends"]["cpu"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda fields: cpu_part(fields)["options"].update(xla_disable_hlo_passes="cse"), "compile option"),
        (lambda fields: cpu_part(fields)["checks"][0][0].__setitem__(1, "__class__"), "would raise __class__"),
        (lambda fields: cpu_part(fields)["results"][0].__setitem__(1, [9]), "do not agree on the results"),
        (lambda fields: fields["captured"][0].__setitem__(0, "int32"), "does not have the listed type"),
    ],
)
def test_a_manifest_that_contradicts_itself_or_asks_too_much_is_refused(path, change, message):
    with pytest.raises(xt.RecordError, match=message):
        xt.load_program(rewritten(path, change))


AS_MAIN = "func.func @main(%x: tensor<f32>) -> tensor<f32> {{ {} return %y : tensor<f32> }}"
FOREIGN = {
    "stablehlo.outfeed": """
        %token = stablehlo.after_all : !stablehlo.token
        %sent = "stablehlo.outfeed"(%x, %token) : (tensor<f32>, !stablehlo.token) -> !stablehlo.token
        %y = stablehlo.negate %x : tensor<f32>
    """,
    "xtensor_max_and_more": "%y = stablehlo.custom_call @xtensor_max_and_more(%x) : (tensor<f32>) -> tensor<f32>",
}


@pytest.mark.parametrize("name", FOREIGN)
def test_an_op_or_call_that_is_not_on_the_list_is_refused(name, tmp_path, monkeypatch):
    serialize = writing.to_artifact
    monkeypatch.setattr(writing, "to_artifact", lambda _: serialize(AS_MAIN.format(FOREIGN[name])))
    xt.export(xt.negative, np.float32(1), path=tmp_path / "foreign.xtr", devices="cpu")
    with pytest.raises(xt.RecordError, match=f"calls '{name}', which is not on the list"):
        xt.load_program(tmp_path / "foreign.xtr")


def test_results_keep_their_keys_and_weak_types(tmp_path):
    def f(x):
        return collections.OrderedDict(b=x + 1, a=x + 2), {"z": xt.full(2, 1.5), "y": x}

    x = np.float32([1, 2])
    xt.export(f, x, path=tmp_path / "f.xtr", devices="cpu")
    for found, expected in zip(xt.load_program(tmp_path / "f.xtr")(x), xt.jit(f)(x), strict=True):
        assert {key: repr(value) for key, value in found.items()} == {key: repr(y) for key, y in expected.items()}
