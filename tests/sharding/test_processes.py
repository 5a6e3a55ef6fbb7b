"""Real processes, which meet on the loopback interface."""

import json
import os
import signal
import socket
import sys
import time

import numpy as np
import pytest
from sharding import job
from sharding.launcher import PROLOGUE, Launcher, finish
from support import run_python

import xtensor as xt

pytestmark = pytest.mark.long

TRAINING = """
from sharding import job

path = os.environ["CHECKPOINT"]
state, first = job.fully_sharded(job.initial_state(), mesh), 0
if os.path.exists(path):
    state, first = xt.load(path, like=state), xt.load_metadata(path)["next"]
for number in range(first, job.STEPS):
    if (index, number, first) == (1, 5, 0):
        os.kill(os.getpid(), signal.SIGKILL)
    own_rows = lambda ids: distributed.shard_local(np.split(ids, 2)[index], mesh, "data")
    state, [loss] = job.train(state, own_rows, [number])
    os.write(1, f"\\nloss {number} {loss}\\n".encode())
    if number % 4 == 3:
        xt.save(path, state, {"next": number + 1})
"""


@pytest.fixture
def launcher():
    launcher = Launcher()
    yield launcher
    for process in launcher.processes:
        process.kill()
        process.wait()


def losses_in(output):
    rows = [line.split() for line in output.splitlines() if line.startswith("loss ")]
    return {int(number): json.loads(loss) for _, number, loss in rows}


def test_training_resumes_after_a_process_is_killed(launcher, tmp_path):
    path = tmp_path / "state.safetensors"
    final, expected = job.train(job.initial_state())

    (code, before), (killed, _) = launcher.run(TRAINING, CHECKPOINT=path)
    assert (code, killed) == (1, -signal.SIGKILL), before
    assert "Process 1 died. Stopping process 0." in before
    assert losses_in(before) == pytest.approx(dict(enumerate(expected[:5])), rel=1e-5)

    for code, after in launcher.run(TRAINING, CHECKPOINT=path, XT_CPU_DEVICES=2):  # on a mesh twice the size
        assert code == 0, after
        assert losses_in(after) == pytest.approx(dict(enumerate(expected[4:], 4)), rel=1e-5)
    np.testing.assert_allclose(xt.load(path, like=final)["model"].up.weight, final["model"].up.weight, atol=1e-4)


def test_tensors_across_processes(launcher):
    script = """
    import pytest

    assert (distributed.process_count(), len(xt.devices()), mesh.size) == (2, 2, 4)
    assert [d.process_index for d in xt.Mesh({"data": 2}).devices] == [0, 1]
    grid, whole = xt.Mesh({"data": 2, "model": 2}), np.arange(32.0).reshape(8, 4)
    for x in (
        xt.shard(whole, grid, "data", "model"),
        distributed.shard_local(np.split(whole, 2)[index], grid, "data", "model"),
        distributed.shard_local(np.split(whole, 2, axis=1)[index], grid, None, "data"),
        distributed.shard_local(whole.reshape(2, 2, 2, 4)[:, index].reshape(4, 4), grid, ("model", "data")),
    ):
        assert (distributed.gather(x) == whole).all()
    assert "<partly in other processes>" in repr(x)
    with pytest.raises(xt.errors.DeviceError, match="distributed.gather"):
        np.asarray(x)
    assert (np.asarray(xt.shard(whole, grid, "model")) == whole).all()

    edges = np.full((4, 3), [5e-324, -0.0, 1.0])
    edges[2, 2] = np.nan
    total, largest, row = xt.jit(lambda x: (x.sum(axis=0), x.max(axis=0), x[3]))(xt.shard(edges, mesh, "data"))
    assert repr((total.tolist(), largest.tolist(), row.tolist())) == (
        "([2e-323, 0.0, nan], [5e-324, -0.0, nan], [5e-324, -0.0, 1.0])"
    )

    with pytest.raises(xt.errors.ShapeError, match=r"Process . passed .*float64\\[[24]\\].*but process ."):
        distributed.shard_local(np.ones(2 + 2 * index), mesh, "data")
    with pytest.raises(xt.errors.DeviceError, match="already joined"):
        distributed.initialize()
    distributed.barrier()
    distributed.shutdown()
    with pytest.raises(xt.errors.DeviceError, match="has left its job"):
        x.min()
    assert (xt.ones(2) + index).tolist() == [1 + index] * 2
    """
    for code, output in launcher.run(script, XT_CPU_DEVICES=2):
        assert code == 0, output


@pytest.mark.parametrize(
    ("culprit", "deed", "timeout", "message"),
    [
        (0, "os.kill(os.getpid(), signal.SIGKILL)", 3600, "Process 0 died. Stopping process 1."),
        (1, "raise KeyError", 3600, "Process 1 ended with an exception. Stopping process 0."),
        (1, "sys.exit()", 8, "Process 1 ended 8 s ago. Process 0 did not"),
        (1, "os.kill(os.getpid(), signal.SIGSTOP)", 8, "unhealthy (stopped sending heartbeats):\n1\n"),
    ],
    ids=["killed", "raised", "left", "frozen"],
)
def test_a_lost_process_ends_the_other(launcher, culprit, deed, timeout, message):
    script = f"""
    import resource
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    distributed.barrier()
    if index == {culprit}:
        {deed}
    distributed.barrier()
    """
    processes = [launcher.start(index, script, timeout=timeout) for index in range(2)]
    code, output = finish(processes[1 - culprit])
    assert code != 0
    assert message in output
    if "raise" in deed:
        assert finish(processes[culprit])[0] == 1


def test_a_death_is_blamed_before_the_exception_that_it_may_have_caused(launcher):
    """A death breaks the others' collectives, and their exceptions can be heard of first."""
    script = """
    import time
    signal.signal(signal.SIGUSR1, lambda *_: 1 / 0)
    print("ready", flush=True)
    while True:
        time.sleep(0.05)
    """
    survivor, victim = processes = [launcher.start(index, script) for index in range(2)]
    for process in processes:
        assert "ready\n" in process.stdout
    victim.send_signal(signal.SIGSTOP)
    os.waitpid(victim.pid, os.WUNTRACED)
    survivor.send_signal(signal.SIGUSR1)
    assert any(line.startswith("ZeroDivisionError") for line in survivor.stdout)
    time.sleep(0.3)
    victim.kill()
    assert "Process 1 died. Stopping process 0." in survivor.stdout.read()
    assert finish(survivor)[0] == 1


@pytest.mark.parametrize(
    ("index", "message"), [(0, "Processes 1, 2 did not join within 2 s"), (1, "Process 0 did not answer at 127.0.0.1")]
)
def test_a_process_that_never_joins_is_named(launcher, index, message):
    code, output = finish(launcher.start(index, count=3, timeout=2))
    assert code == 1
    assert f"DeviceError: [initialize] {message}" in output


def test_processes_must_agree_on_their_number(launcher):
    for process in [launcher.start(0, count=2), launcher.start(1, count=3)]:
        assert "Process 1 expects 3 processes, but process 0 expects 2." in finish(process)[1]


def test_a_port_in_use(launcher):
    with socket.create_server(("127.0.0.1", launcher.port)):
        assert f"Process 0 cannot listen at 127.0.0.1:{launcher.port}" in finish(launcher.start(0))[1]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a second loopback address")
def test_the_coordinator_binds_only_to_its_address(launcher):
    script = """
    import socket
    port = int(os.environ["MASTER_PORT"])
    socket.create_connection(("127.0.0.1", port)).close()
    if index == 0:
        socket.create_server(("127.0.0.2", port)).close()  # which a wildcard listener would prevent
    """
    first = launcher.start(0, script)
    with launcher.connect() as stray:
        socket.create_server(("127.0.0.2", launcher.port)).close()
        stray.sendall(b"GET / HTTP/1.1\r\n\xff\r\n")
        assert stray.recv(1) == b""  # and the job goes on
    for process in [launcher.start(1, script), first]:
        code, output = finish(process)
        assert code == 0, output


SUM_OVER_PROCESSES = 'assert xt.shard(np.arange(4), mesh, "data").sum().item() == 6'


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a second loopback address")
def test_a_name_that_process_0_resolves_to_loopback(launcher):
    """As Debian's /etc/hosts has it. 127.0.0.2 stands for the address by which other machines know that name."""

    def resolving_to(address):
        return f"""
        import socket
        resolve = socket.getaddrinfo
        socket.getaddrinfo = lambda host, *args, **options: resolve("{address}", *args, **options)
        """

    options = {"script": SUM_OVER_PROCESSES, "timeout": 20, "MASTER_ADDR": "node0"}
    processes = [launcher.start(n, first=resolving_to(x), **options) for n, x in enumerate(["127.0.1.1", "127.0.0.2"])]
    for code, output in map(finish, processes):
        assert code == 0, output


@pytest.mark.torch
def test_torchrun_while_the_next_port_is_taken(tmp_path):
    (tmp_path / "job.py").write_text(PROLOGUE + SUM_OVER_PROCESSES)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={taken.getsockname()[1] - 1}"]
        script = "from torch.distributed.run import main; main()"
        assert run_python(script, *options, tmp_path / "job.py", TIMEOUT="60", XT_DEVICE="cpu").returncode == 0
