"""Builds the CPU kernels with ninja. Without a working compiler, the package installs without them."""

import os
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

import ninja
import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

SOURCES = Path("csrc")
FLAGS = ["-std=c++17", "-O3", "-fPIC", "-fvisibility=hidden", "-ffp-contract=fast", "-fno-math-errno"]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
X86_VARIANTS = {"avx2": AVX2, "avx512": AVX512, "avx512_bf16": [*AVX512, "-mavx512bf16"]}


def words(variable: str, default: str = "") -> list[str]:
    return shlex.split(os.environ.get(variable, default))


def commands(build: Path, library: Path) -> dict[Path, tuple[list[Path], list[str]]]:
    """For each file to make, its inputs and the command that makes it."""
    compiler = [*words("CXX", "c++"), *FLAGS, *words("CXXFLAGS")]
    x86 = subprocess.check_output([*compiler, "-dumpmachine"], text=True).startswith(("x86_64", "amd64"))
    variants = {"baseline": [], **(X86_VARIANTS if x86 else {})}
    units = {name: ("passes.cpp", [f"-DSOAG_ISA={name}", *flags]) for name, flags in variants.items()}
    units["binding"] = ("binding.cpp", [f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"])
    headers = sorted(SOURCES.glob("*.h"))
    steps = {
        build / f"{name}.o": ([SOURCES / source, *headers], [*compiler, *flags, "-c", str(SOURCES / source)])
        for name, (source, flags) in units.items()
    }
    platform = ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else ["-ldl"]
    steps[library] = (list(steps), [*compiler, "-shared", *map(str, steps), *platform, *words("LDFLAGS")])
    return steps


def run_ninja(build: Path, library: Path) -> None:
    if sys.platform == "win32":
        raise OSError("they need dlopen, which Windows lacks")
    build.mkdir(parents=True, exist_ok=True)
    with (build / "build.ninja").open("w", encoding="utf-8") as file:
        writer = ninja.Writer(file, width=100_000)  # type: ignore[arg-type]  # Its stub says str.
        writer.variable("builddir", ninja.escape(str(build)))
        writer.rule("run", "$line", description="$out")
        for output, (inputs, command) in commands(build, library).items():
            line = ninja.escape(shlex.join([*command, "-o", str(output)]))
            writer.build([str(output)], "run", list(map(str, inputs)), variables={"line": line})
    subprocess.run([Path(ninja.BIN_DIR, "ninja"), "-f", build / "build.ninja"], check=True)


class NinjaBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        library = Path(self.get_ext_fullpath(ext.name))
        try:
            run_ninja(Path(self.build_temp), library)
        except (OSError, subprocess.CalledProcessError) as error:
            # The install goes on, and must not pair today's Python code with a library built from older sources.
            library.unlink(missing_ok=True)
            if self.editable_mode:
                Path(self.get_ext_filename(ext.name)).unlink(missing_ok=True)
            raise CompileError(f"the CPU kernels were not built: {error}") from error


setup(
    ext_modules=[
        Extension(
            "soag_kernels._C",
            sources=sorted(map(str, SOURCES.glob("*.cpp"))),
            depends=sorted(map(str, SOURCES.glob("*.h"))),
            optional=True,
        )
    ],
    cmdclass={"build_ext": NinjaBuild},
)
