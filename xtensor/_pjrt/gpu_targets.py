"""Descriptions of GPUs, for compiling without one."""

from typing import NamedTuple

from xtensor.errors import DeviceError


class _Card(NamedTuple):
    name: str
    capability: str
    cores: int
    fpus_per_core: int
    threads_per_core: int
    shared_kib_per_core: int
    clock_ghz: float
    bytes_per_second: int
    l2_mib: int
    memory_gib: int


_HOPPER, _BLACKWELL, _RTX_BLACKWELL = (
    f"major: {major} minor: 0 feature_extension: ACCELERATED_FEATURES" for major in (9, 10, 12)
)
_CARDS = {
    "sm_80": _Card("NVIDIA A100-SXM4-80GB", "major: 8 minor: 0", 108, 64, 2048, 164, 1.41, 2039 * 10**9, 40, 79),
    "sm_86": _Card("NVIDIA RTX A6000", "major: 8 minor: 6", 84, 128, 1536, 100, 1.8, 768 * 10**9, 6, 47),
    "sm_89": _Card("NVIDIA L40S", "major: 8 minor: 9", 142, 128, 1536, 100, 2.52, 864 * 10**9, 96, 44),
    "sm_90": _Card("NVIDIA H100 80GB HBM3", _HOPPER, 132, 128, 2048, 228, 1.98, 3352 * 10**9, 50, 79),
    "sm_100": _Card("NVIDIA B200", _BLACKWELL, 148, 128, 2048, 228, 1.965, 7672 * 10**9, 126, 178),
    "sm_120": _Card("NVIDIA GeForce RTX 5090", _RTX_BLACKWELL, 170, 128, 1536, 100, 2.41, 1792 * 10**9, 96, 31),
}


def target_config(target: str, cuda_major: int) -> str:
    """XLA's GpuTargetConfigProto, as text, for a typical card of the architecture `target`."""
    card = _CARDS[target]
    return f"""
        gpu_device_info {{
          threads_per_block_limit: 1024
          threads_per_warp: 32
          threads_per_core_limit: {card.threads_per_core}
          shared_memory_per_block: 49152
          shared_memory_per_block_optin: {(card.shared_kib_per_core - 1) << 10}
          shared_memory_per_core: {card.shared_kib_per_core << 10}
          core_count: {card.cores}
          fpus_per_core: {card.fpus_per_core}
          clock_rate_ghz: {card.clock_ghz}
          block_dim_limit_x: 2147483647
          block_dim_limit_y: 65535
          block_dim_limit_z: 65535
          memory_bandwidth: {card.bytes_per_second}
          l2_cache_size: {card.l2_mib << 20}
          device_memory_size: {card.memory_gib << 30}
          registers_per_core_limit: 65536
          registers_per_block_limit: 65536
          cuda_compute_capability {{ {card.capability} }}
        }}
        platform_name: "CUDA"
        dnn_version_info {{ major: 9 minor: 12 }}
        runtime_version {{ major: {cuda_major} }}
        device_description_str: "{card.name}"
    """


def require_known_target(target: str) -> None:
    if target not in _CARDS:
        raise DeviceError(f"Unknown CUDA target {target!r}; the targets are {', '.join(_CARDS)}.")
