"""Compiles the kernel. Without a compiler the build goes on, and the package uses the array twins.

pip runs this as Hatchling's hook. Bazel runs it as `python build_kernel.py SOURCE TARGET`.
"""

import shutil
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

import numpy
import setuptools
import setuptools.errors

SOURCE = "rwrl_data/store/_kernel.c"
# Without fused multiply-adds, the kernel rounds as its twins do.
FLAGS = [] if sys.platform == "win32" else ["-O3", "-ffp-contract=off"]


def compile_kernel(source: Path, target: Path) -> bool:
    """Whether it worked. Setuptools knows each platform's compiler, and obeys CC and CFLAGS."""
    extension = setuptools.Extension(
        "_kernel", [str(source)], [numpy.get_include()], extra_compile_args=FLAGS
    )
    command = setuptools.Distribution({"ext_modules": [extension]}).get_command_obj("build_ext")
    with tempfile.TemporaryDirectory() as scratch:
        command.build_lib = command.build_temp = scratch
        try:
            command.ensure_finalized()
            command.run()
        except (setuptools.errors.CCompilerError, setuptools.errors.BaseError) as error:
            print(f"rwrl_data goes without its kernel, and is slower: {error}", file=sys.stderr)
            return False
        target.unlink(missing_ok=True)  # A running program may have the old file mapped.
        shutil.copy(command.get_ext_fullpath("_kernel"), target)
    return True


def get_build_hook() -> type:
    from hatchling.builders.hooks.plugin.interface import BuildHookInterface

    class KernelHook(BuildHookInterface):
        def initialize(self, version: str, build_data: dict[str, Any]) -> None:
            self.scratch = tempfile.TemporaryDirectory()
            name = SOURCE.removesuffix(".c") + sysconfig.get_config_var("EXT_SUFFIX")
            if version == "editable":
                compile_kernel(Path(self.root, SOURCE), Path(self.root, name))
            elif compile_kernel(
                Path(self.root, SOURCE), built := Path(self.scratch.name, "kernel")
            ):
                build_data["force_include"][str(built)] = name
                build_data.update(pure_python=False, infer_tag=True)

        def finalize(self, *_: Any) -> None:
            self.scratch.cleanup()

    return KernelHook


if __name__ == "__main__":
    source, target = map(Path, sys.argv[1:])
    if not compile_kernel(source, target):
        target.write_bytes(b"")  # Bazel needs its output, and an empty one fails to import.
