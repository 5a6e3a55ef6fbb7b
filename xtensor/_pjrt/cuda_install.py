"""Finds the CUDA plugin and NVIDIA's wheels on disk, without importing them."""

import importlib.util
from dataclasses import dataclass
from pathlib import Path

from xtensor._pjrt.bindings import JAXLIB_VERSION
from xtensor._pjrt.cuda_driver import CudaUnavailable, fitting_cuda_major, install_command

# In load order: each may need those before it.
_LIBRARIES = {
    13: (
        "cu13/lib/libcudart.so.13",
        "cu13/lib/libnvJitLink.so.13",
        "cu13/lib/libnvrtc.so.13",
        "cu13/lib/libcublasLt.so.13",
        "cu13/lib/libcublas.so.13",
        "cu13/lib/libcupti.so.13",
        "cu13/lib/libcusparse.so.12",
        "cu13/lib/libcusolver.so.12",
        "cu13/lib/libcufft.so.12",
        "nccl/lib/libnccl.so.2",
        "nvshmem/lib/libnvshmem_host.so.3",
        "cudnn/lib/libcudnn.so.9",
    ),
    12: (
        "cuda_runtime/lib/libcudart.so.12",
        "nvjitlink/lib/libnvJitLink.so.12",
        "cuda_nvrtc/lib/libnvrtc.so.12",
        "cublas/lib/libcublasLt.so.12",
        "cublas/lib/libcublas.so.12",
        "cuda_cupti/lib/libcupti.so.12",
        "cusparse/lib/libcusparse.so.12",
        "cusolver/lib/libcusolver.so.11",
        "cufft/lib/libcufft.so.11",
        "nccl/lib/libnccl.so.2",
        "nvshmem/lib/libnvshmem_host.so.3",
        "cudnn/lib/libcudnn.so.9",
    ),
}
_TOOLKIT_FOLDER = {13: "cu13", 12: "cuda_nvcc"}


@dataclass(frozen=True)
class CudaInstall:
    major: int  # of CUDA
    version: str  # of the plugin
    plugin: Path

    def require_matching_jaxlib(self) -> None:
        """Neither wheel depends on jaxlib, so pip lets the versions drift apart."""
        versions = [self.version]
        for folder in _package_folders(self.kernels_package):
            versions.append(_installed_version(folder.parent, self.kernels_package))
        if len(versions) == 1:
            raise CudaUnavailable(f"the package jax-cuda{self.major}-plugin is missing", install_command(self.major))
        for version in versions:
            if version != JAXLIB_VERSION:
                raise CudaUnavailable(
                    f"the CUDA plugin is version {version} but jaxlib is {JAXLIB_VERSION}",
                    install_command(self.major),
                )

    @property
    def kernels_package(self) -> str:
        return f"jax_cuda{self.major}_plugin"

    def libraries(self) -> list[Path]:
        """The NVIDIA libraries that came as wheels. The plugin seeks any others on the system."""
        return [path for name in _LIBRARIES[self.major] if (path := _in_nvidia_wheels(name))]

    def toolkit(self) -> Path | None:
        """The folder that holds ptxas and libdevice, if they came as wheels."""
        ptxas = _in_nvidia_wheels(f"{_TOOLKIT_FOLDER[self.major]}/bin/ptxas")
        return ptxas.parent.parent if ptxas else None

    def only_compiles(self) -> bool:
        """Whether the compiler is here without the libraries that a GPU needs, as with the cuda-compile extra."""
        return self.toolkit() is not None and not any("cublas" in path.name for path in self.libraries())


def find_install() -> CudaInstall:
    """The installed plugin: one that matches jaxlib if there is a choice, then the CUDA that suits this machine."""
    found = [
        CudaInstall(major, _installed_version(folder.parent, f"jax_cuda{major}_pjrt"), plugin)
        for major in _LIBRARIES
        for folder in _package_folders("jax_plugins")
        if (plugin := folder / f"xla_cuda{major}" / "xla_cuda_plugin.so").is_file()
    ]
    if not found:
        raise CudaUnavailable("the CUDA plugin is not installed", install_command(fitting_cuda_major()))
    if len(found) == 1:
        return found[0]
    return min(found, key=lambda install: (install.version != JAXLIB_VERSION, install.major != fitting_cuda_major()))


def _package_folders(name: str) -> list[Path]:
    spec = importlib.util.find_spec(name)
    return [Path(folder) for folder in spec.submodule_search_locations or ()] if spec else []


def _in_nvidia_wheels(name: str) -> Path | None:
    return next((path for folder in _package_folders("nvidia") if (path := folder / name).exists()), None)


def _installed_version(site: Path, distribution: str) -> str:
    from importlib import metadata  # slow to import, and needed only where a plugin is installed

    found = metadata.distributions(name=distribution, path=[str(site)])
    return next((each.version for each in found), "unknown")
