"""The C libraries, where there is a compiler. The rest of the build is in pyproject.toml.

They are for ctypes, and so need no Python headers.
"""

from pathlib import Path

from setuptools import Extension, setup

# Python's own flags let signed integers wrap, which costs the kernel's indices a twentieth of its time.
OPTIMISING = ["-O3", "-ffp-contract=fast", "-fno-math-errno", "-fno-wrapv"]


def kernels_of(package: str) -> Extension:
    source = Path(*package.split("."), "c")
    return Extension(
        f"{package}._native",
        sources=sorted(map(str, source.glob("*.c"))),
        depends=sorted(map(str, source.glob("*.h"))),
        extra_compile_args=[*OPTIMISING, "-std=gnu11", "-g0"],
        libraries=["m"],
        optional=True,
    )


setup(
    ext_modules=[
        kernels_of("evo.organisms.microgpt"),
        kernels_of("evo.organisms.stacking"),
        Extension("evo.engine._noise", sources=["evo/engine/noise.c"], optional=True),
        Extension("evo.storage._small_files", sources=["evo/storage/small_files.c"], optional=True),
    ]
)
