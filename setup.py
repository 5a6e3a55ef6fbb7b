"""Builds the native extension. The rest of the packaging is in pyproject.toml."""

import importlib.util
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError, ExecError


def xla_include_dirs() -> list[str]:
    jaxlib = importlib.util.find_spec("jaxlib")
    return [str(Path(jaxlib.origin).parent / "include")] if jaxlib and jaxlib.origin else []


class BuildOrExplain(build_ext):
    def build_extension(self, extension: Extension) -> None:
        try:
            super().build_extension(extension)
        except (CCompilerError, ExecError) as error:
            raise SystemExit(
                f"{error}\nxtensor needs a C++17 compiler and Python's headers. On Debian or Ubuntu: apt install g++ "
                "python3-dev. On Fedora: dnf install gcc-c++ python3-devel. With conda: conda install cxx-compiler."
            ) from None


setup(
    cmdclass={"build_ext": BuildOrExplain},
    ext_modules=[
        Extension(
            "xtensor._pjrt._native",
            sources=sorted(map(str, Path("native").glob("*.cc"))),
            depends=sorted(map(str, Path("native").glob("*.h"))),
            include_dirs=xla_include_dirs(),
            define_macros=[("Py_LIMITED_API", "0x030B0000")],
            extra_compile_args=["-std=c++17", "-O3", "-g0", "-fvisibility=hidden", "-ffp-contract=off"],
            language="c++",
            py_limited_api=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
