"""Builds the native extension. The rest of the packaging is in pyproject.toml."""

import importlib.util
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError, ExecError
from setuptools.modified import newer_group


def xla_include_dirs() -> list[str]:
    jaxlib = importlib.util.find_spec("jaxlib")
    return [str(Path(jaxlib.origin).parent / "include")] if jaxlib and jaxlib.origin else []


class BuildOrExplain(build_ext):
    def run(self) -> None:
        # An editable install builds in a new folder, so each virtual environment would compile the same sources again.
        inputs = [__file__, *self.extensions[0].sources, *self.extensions[0].depends]
        if not self.editable_mode or newer_group(inputs, "xtensor/_pjrt/_native.abi3.so"):
            super().run()

    def build_extension(self, extension: Extension) -> None:
        compile_serially = self.compiler.compile

        def compile_in_parallel(sources: list[str], **options: Any) -> list[str]:
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                return list(pool.map(lambda source: compile_serially([source], **options)[0], sources))

        self.compiler.compile = compile_in_parallel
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
