from dataclasses import replace

import pytest

import xtensor as xt
from xtensor._pjrt.launchers import JobLaunch, detect
from xtensor.errors import ArgumentError, DeviceError

TORCHRUN = {"RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "1", "MASTER_ADDR": "node0", "MASTER_PORT": "29500"}
OPEN_MPI = {f"OMPI_COMM_WORLD_{k}": v for k, v in {"RANK": "3", "SIZE": "4", "LOCAL_RANK": "1"}.items()}
SLURM = {"SLURM_PROCID": "2", "SLURM_NTASKS": "4", "SLURM_LOCALID": "0", "SLURM_JOB_ID": "77", "SLURM_STEP_ID": "0"}
SRUN = SLURM | {"SLURM_STEP_NODELIST": "gpu[07-08]", "SLURM_STEP_NUM_NODES": "2"}


def test_torchrun():
    assert detect(TORCHRUN) == detect(TORCHRUN | SRUN) == JobLaunch(5, 8, "node0", 29500, (1,))
    assert detect(TORCHRUN | {"TORCHELASTIC_USE_AGENT_STORE": "True"}).has_store
    assert detect(TORCHRUN | {"LOCAL_WORLD_SIZE": "8"}).one_machine
    assert detect(TORCHRUN | {"LOCAL_WORLD_SIZE": "1"}).gpus is None


def test_open_mpi():
    launch = detect(OPEN_MPI | SRUN | {"OMPI_MCA_orte_hnp_uri": "1531576320.0;tcp://10.96.0.1,10.148.0.1:34911"})
    assert replace(launch, port=None) == JobLaunch(3, 4, "10.96.0.1", None, (1,))
    assert detect(OPEN_MPI).address is None
    assert detect(OPEN_MPI | {"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}).host == "127.0.0.1"
    assert detect(OPEN_MPI | {"MASTER_ADDR": "node0", "MASTER_PORT": "7000"}).address == "node0:7000"


def test_slurm():
    launch = detect(SRUN)
    assert replace(launch, port=None) == JobLaunch(2, 4, "gpu07", None, (0,))
    assert 20000 <= launch.port < 30000
    assert launch.port == detect(SRUN | {"SLURM_PROCID": "0"}).port != detect(SRUN | {"SLURM_STEP_ID": "1"}).port
    assert detect(SRUN | {"SLURM_STEP_NUM_NODES": "4"}).gpus is None
    assert detect(SRUN | {"CUDA_VISIBLE_DEVICES": "3"}).gpus is None
    for given in ({"SLURM_GPUS_PER_TASK": "2"}, {"SLURM_TRES_PER_TASK": "cpu=8,gres/gpu=2"}):
        assert detect(SRUN | given | {"CUDA_VISIBLE_DEVICES": "0,1"}).gpus is None
    assert detect(SRUN | {"CUDA_VISIBLE_DEVICES": "0,1", "SLURM_GPU_BIND": "none"}).gpus == (0,)
    assert detect(SLURM) == JobLaunch()  # a batch script, outside srun


@pytest.mark.parametrize("unbound", [{"SLURM_GPU_BIND": "none"}, {"SLURM_TRES_BIND": "gres/gpu:verbose,none"}])
@pytest.mark.parametrize(
    ("asked", "shares"),
    [
        ({"SLURM_GPUS_PER_TASK": "1"}, [(0,), (1,), (2,), (3,)]),
        ({"SLURM_GPUS_PER_TASK": "a100:2"}, [(0, 1), (2, 3)]),
        ({"SLURM_TRES_PER_TASK": "cpu=8,gres/gpu:h100=2"}, [(0, 1), (2, 3)]),
    ],
)
def test_slurm_tasks_that_see_every_gpu_take_their_own(unbound, asked, shares):
    job = SRUN | asked | {"CUDA_VISIBLE_DEVICES": "0,1,2,3"}
    assert [detect(job | unbound | {"SLURM_LOCALID": str(n)}).gpus for n in range(len(shares))] == shares
    assert detect(job).gpus is detect(job | {"SLURM_GPU_BIND": "closest"}).gpus is None


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("a", "a"), ("a1,b[2-3]", "a1"), ("n[003,007-009],m1", "n003"), ("r[1-2]n[05-06].lan", "r1n05.lan")],
)
def test_slurm_node_lists(nodes, first):
    assert detect(SRUN | {"SLURM_STEP_NODELIST": nodes}).host == first


def test_a_variable_that_is_no_number():
    with pytest.raises(ArgumentError, match="WORLD_SIZE is 'eight'"):
        detect(TORCHRUN | {"WORLD_SIZE": "eight"})


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((), {}, "torchrun, mpirun or srun"),
        ((None, 2, 0), {}, "MASTER_ADDR"),
        (("127.0.0.1", 2, 0), {}, "not an address"),
        ((":1234", 2, 0), {}, "not an address"),
        (("127.0.0.1:70000", 2, 0), {}, "not an address"),
        (("127.0.0.1:1234", 2, 2), {}, "no process 2 among 2"),
        (("127.0.0.1:1234", "2", 0), {}, "must be an integer"),
        (("127.0.0.1:1234", 2, 0), {"timeout": 0}, "timeout must be"),
    ],
)
def test_bad_arguments(arguments, options, message, monkeypatch):
    monkeypatch.setattr("os.environ", {})
    with pytest.raises(ArgumentError, match=message):
        xt.distributed.initialize(*arguments, **options)


def test_it_is_too_late_once_a_device_is_in_use():
    xt.devices()
    xt.distributed.initialize(num_processes=1, process_id=0)  # which has nobody to join
    with pytest.raises(DeviceError, match="before making a tensor"):
        xt.distributed.initialize("127.0.0.1:1234", 2, 0)
