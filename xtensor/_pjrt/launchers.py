"""Reads a process's place in its job from the variables that torchrun, Open MPI and SLURM set."""

from __future__ import annotations

import dataclasses
import re
import zlib
from collections.abc import Mapping

from xtensor.errors import ArgumentError

_FIRST_PORT, _PORTS = 20000, 10000  # below the range that Linux gives to outgoing connections


@dataclasses.dataclass(frozen=True)
class JobLaunch:
    """None marks what the launcher does not say."""

    index: int | None = None
    count: int | None = None
    host: str | None = None
    port: int | None = None
    gpus: tuple[int, ...] | None = None  # its own, where several processes see a machine's GPUs
    one_machine: bool = False  # every process is known to be on this one
    has_store: bool = False  # torchrun itself listens at the address, with a store for the processes to share

    @property
    def address(self) -> str | None:
        return None if self.host is None or self.port is None else f"{self.host}:{self.port}"


def detect(variables: Mapping[str, str]) -> JobLaunch:
    """SLURM comes last, since the other two also run inside its jobs. MASTER_ADDR and MASTER_PORT win in all."""
    launch = _torchrun(variables) or _open_mpi(variables) or _slurm(variables) or JobLaunch()
    port = _number(variables, "MASTER_PORT")
    given_one_gpu = re.fullmatch(r"[^,]+", variables.get("CUDA_VISIBLE_DEVICES", ""))
    return dataclasses.replace(
        launch,
        host=variables.get("MASTER_ADDR", "").strip() or launch.host,
        port=launch.port if port is None else port,
        gpus=None if given_one_gpu else launch.gpus,
        has_store=port is not None and variables.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
    )


def _torchrun(variables: Mapping[str, str]) -> JobLaunch | None:
    index, count = _number(variables, "RANK"), _number(variables, "WORLD_SIZE")
    if index is None or count is None:
        return None
    here = _number(variables, "LOCAL_WORLD_SIZE")
    gpus = None if here == 1 else _share_of(_number(variables, "LOCAL_RANK"))
    return JobLaunch(index, count, gpus=gpus, one_machine=here == count)


def _open_mpi(variables: Mapping[str, str]) -> JobLaunch | None:
    index, count, here, local_index = (
        _number(variables, f"OMPI_COMM_WORLD_{name}") for name in ("RANK", "SIZE", "LOCAL_SIZE", "LOCAL_RANK")
    )
    if index is None or count is None:
        return None
    uri = variables.get("OMPI_MCA_orte_hnp_uri", "")  # mpirun's own address; Open MPI 5 does not set it
    mpirun = re.search(r"tcp://([\d.]+)", uri)
    host = "127.0.0.1" if here == count else mpirun[1] if mpirun else None
    port = _port_of(variables.get("PMIX_NAMESPACE", uri))
    return JobLaunch(index, count, host, port, None if here == 1 else _share_of(local_index), here == count)


def _slurm(variables: Mapping[str, str]) -> JobLaunch | None:
    index, count = _number(variables, "SLURM_PROCID"), _number(variables, "SLURM_NTASKS")
    nodes = variables.get("SLURM_STEP_NODELIST")  # only srun sets it; a batch script is one process
    if index is None or count is None or not nodes:
        return None
    first_node = re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0].strip()
    port = _port_of(f"{variables.get('SLURM_JOB_ID')}.{variables.get('SLURM_STEP_ID')}")
    machines = _number(variables, "SLURM_STEP_NUM_NODES")
    gpus = None if machines == count else _slurm_gpus(variables)
    return JobLaunch(index, count, first_node, port, gpus, machines == 1)


def _slurm_gpus(variables: Mapping[str, str]) -> tuple[int, ...] | None:
    """None if SLURM shows the task only its own GPUs. `--gpus-per-task` does that, except with `--gpu-bind=none`."""
    per_task = variables.get("SLURM_GPUS_PER_TASK") or _gpu_entry(variables.get("SLURM_TRES_PER_TASK", ""), ",")
    binding = variables.get("SLURM_GPU_BIND") or _gpu_entry(variables.get("SLURM_TRES_BIND", ""), "+")
    is_bound = binding.removeprefix("verbose,") != "none" if binding else bool(per_task)
    if is_bound:
        return None
    count = re.search(r"(?:^|[:=])(\d+)$", per_task)  # the card's type may come first, as in a100:2
    return _share_of(_number(variables, "SLURM_LOCALID"), int(count[1]) if count else 1)


def _gpu_entry(resources: str, separator: str) -> str:
    """What a list of SLURM's resources, such as `cpu=8,gres/gpu=2`, says about GPUs."""
    for entry in resources.split(separator):
        if found := re.fullmatch(r"(?:gres[/:])?gpu[:=](.*)", entry):
            return found[1]
    return ""


def _share_of(local_index: int | None, count: int = 1) -> tuple[int, ...] | None:
    """The GPUs of a process, if each on its machine takes `count` of them."""
    return None if local_index is None else tuple(range(local_index * count, (local_index + 1) * count))


def _port_of(job: str) -> int:
    return _FIRST_PORT + zlib.crc32(job.encode(errors="replace")) % _PORTS


def _number(variables: Mapping[str, str], name: str) -> int | None:
    text = variables.get(name, "").strip()
    if text and not text.isdecimal():
        raise ArgumentError(f"[initialize] {name} is {text!r}, which is not a whole number. Correct it, or unset it.")
    return int(text) if text else None
