import numpy as np
import pytest
from support import run_python

from lowering.stablehlo.subnormals import handler_on_every_device, handler_on_one_device
from xtensor import _pjrt

TINY = np.float32(1e-42)
OPTIONS = {"xla_cpu_ftz": False, "xla_disable_hlo_passes": "algsimp", "keep_nan_in_reductions": True}
SCHEDULERS = {"default": {}, "memory": {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}}

MATMUL = "$r = stablehlo.dot_general $x, %identity, contracting_dims = [1] x [0] : ($T, $T) -> $T"
DOUBLE = "$r = stablehlo.add $x, $x : $T"
DOUBLE_IN_A_LOOP = """
$r_go = stablehlo.constant dense<true> : tensor<i1>
$r_end, $r = stablehlo.while($r_again = $r_go, $r_value = $x) : tensor<i1>, $T
cond { stablehlo.return $r_again : tensor<i1> }
do {
  $r_stop = stablehlo.not $r_again : tensor<i1>
  $r_twice = stablehlo.add $r_value, $r_value : $T
  stablehlo.return $r_stop, $r_twice : tensor<i1>, $T
}"""


def chains(steps, count, side, attributes="", prologue=None):
    """A program that takes `count` matrices through `steps`, each on its own; then an identity matrix."""
    matrix = f"tensor<{side}x{side}xf32>"
    names = [f"%x{n}" for n in range(count)]
    lines = handler_on_one_device() if prologue is None else list(prologue)
    for depth, step in enumerate(steps):
        for n, name in enumerate(names):
            names[n] = f"%v{depth}_{n}"
            lines.append(step.replace("$r", names[n]).replace("$x", name).replace("$T", matrix))
    arguments = ", ".join([*(f"%x{n}: {matrix} {attributes}" for n in range(count)), f"%identity: {matrix}"])
    types = ", ".join([matrix] * count)
    body = "\n".join(lines)
    return f"func.func @main({arguments}) -> ({types}) {{\n{body}\nreturn {', '.join(names)} : {types}\n}}"


def load(text, count, side, device, **options):
    return _pjrt.compile_program(text, OPTIONS | options, device, [((side, side), np.float32)] * count)


def inputs(count, side):
    return [*[np.full((side, side), TINY)] * count, np.eye(side, dtype=np.float32)]


def first_operation(hlo):
    lines = hlo[hlo.index("ENTRY") :].splitlines()[1:]
    return next(line for line in lines if " parameter(" not in line and " constant(" not in line)


@pytest.mark.parametrize("scheduler", SCHEDULERS)
@pytest.mark.parametrize(
    "steps, factor, count, side",
    [
        ([DOUBLE], 2, 1, 2),  # runs on the calling thread
        ([DOUBLE], 2, 1, 1024),  # split over the pool
        ([MATMUL], 1, 1, 192),
        ([MATMUL, DOUBLE, MATMUL], 2, 24, 32),  # independent chains run side by side
        ([DOUBLE_IN_A_LOOP, MATMUL], 2, 6, 32),
    ],
)
def test_subnormals_survive(cpu, run, scheduler, steps, factor, count, side):
    program = load(chains(steps, count, side), count, side, cpu, **SCHEDULERS[scheduler])
    assert "xtensor_keep_subnormals" in first_operation(program.hlo())
    for _ in range(3):
        assert all((result == factor * TINY).all() for result in run(program, *inputs(count, side)))


def test_a_program_that_waits_for_another(cpu):
    program = load(chains([DOUBLE], 1, 512), 1, 512, cpu)
    value, identity = (_pjrt.upload(array, cpu) for array in inputs(1, 512))
    for _ in range(8):
        [value] = program.execute([value, identity]).consume_with_handlers(program.handlers)
    assert (_pjrt.download(value) == 256 * TINY).all()


def test_donation_needs_no_copy(cpu, run):
    program = load(chains([DOUBLE], 12, 64, "{jax.buffer_donor = true}"), 12, 64, cpu)
    assert all((result == 2 * TINY).all() for result in run(program, *inputs(12, 64)))
    assert program.memory().alias_bytes == 12 * 64 * 64 * 4
    assert (
        program.memory().temp_bytes
        == load(chains([DOUBLE], 12, 64, "{jax.buffer_donor = true}", prologue=[]), 12, 64, cpu).memory().temp_bytes
    )


def test_the_call_does_not_outlast_its_program(cpu, run):
    with_call = load(chains([DOUBLE], 1, 2), 1, 2, cpu)
    without = load(chains([DOUBLE], 1, 2, prologue=[]), 1, 2, cpu, xla_cpu_ftz=True)
    assert run(with_call, *inputs(1, 2))[0].all()
    assert not run(without, *inputs(1, 2))[0].any()
    assert TINY + TINY > 0


def test_several_devices(fresh_python, tmp_path):
    single = chains([MATMUL, DOUBLE], 1, 64)
    rows = '{sdy.sharding = #sdy.sharding<@mesh, [{"x"}, {}]>}'
    main = chains([MATMUL, DOUBLE, MATMUL], 12, 64, rows, handler_on_every_device("mesh", ["x"]))
    partitioned = f'module {{ sdy.mesh @mesh = <["x"=2]>\n{main} }}'
    hlo = fresh_python(f"""
        from pathlib import Path
        from xtensor._pjrt.bindings import ArrayType, hlo, xla
        from xtensor._pjrt.options import compile_with_options

        _pjrt.set_cpu_device_count(2)
        devices = _pjrt.devices("cpu")
        tiny, identity = np.full((64, 64), 1e-42, "f"), np.eye(64, dtype="f")
        arguments = [_pjrt.upload(array, devices[0]) for array in (tiny, identity)]
        for device in devices:  # the second loads what the first compiled
            program = _pjrt.compile_program(
                {single!r}, {OPTIONS}, device, [((64, 64), "f")], cache_dir=Path({str(tmp_path)!r})
            )
            copies = [_pjrt.copy_to(raw, device) for raw in arguments]
            [result] = program.execute(copies).consume_with_handlers(program.handlers)
            assert (_pjrt.download(result) == 2 * tiny).all()

        handles = [device._handle for device in devices]
        compile_ = lambda options: handles[0].client.compile_and_load({partitioned!r}, handles, options)
        program = compile_with_options(compile_, {OPTIONS}, "cpu", [0, 1])
        def put(shards, sharding):
            sharding = xla.GSPMDSharding(handles, sharding)
            whole = ArrayType((64, 64), tiny.dtype)
            return xla.batched_device_put(whole, sharding, shards, handles, enable_x64=True)
        arguments = [put([tiny[:32]] * 2, hlo.HloSharding.iota_tile([2, 1]))] * 12
        arguments.append(put([identity] * 2, hlo.HloSharding.replicate()))
        handler = lambda shards: [np.asarray(memoryview(shard.block_until_ready())) for shard in shards]
        for shards in program.execute_sharded(arguments).consume_with_handlers([handler] * 12):
            assert len(shards) == 2 and all((shard == 2 * tiny[0]).all() for shard in shards)
        print(program.hlo_modules()[0].to_string())
    """).stdout
    assert "xtensor_keep_subnormals" in first_operation(hlo)


def test_without_the_extension_the_import_fails():
    script = "import sys; sys.modules['xtensor._pjrt._native'] = None; import xtensor"
    assert "Install a C++ compiler" in run_python(script, check=False).stderr
