"""microgpt's C kernel, where there is a compiler. The rest of the build is in pyproject.toml.

It is for ctypes, and so needs no Python headers.
"""

from pathlib import Path

from setuptools import Extension, setup

SOURCE = Path("evo/organisms/microgpt/c")
# Python's own flags let signed integers wrap, which costs the kernel's indices a twentieth of its time.
OPTIMISING = ["-O3", "-ffp-contract=fast", "-fno-math-errno", "-fno-wrapv"]

setup(
    ext_modules=[
        Extension(
            "evo.organisms.microgpt._native",
            sources=sorted(map(str, SOURCE.glob("*.c"))),
            depends=sorted(map(str, SOURCE.glob("*.h"))),
            extra_compile_args=[*OPTIMISING, "-std=gnu11", "-g0"],
            libraries=["m"],
            optional=True,
        )
    ]
)
