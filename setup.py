"""microgpt's native kernel, where there is a compiler. The rest of the build is in pyproject.toml."""

from pathlib import Path

from setuptools import Extension, setup

SOURCE = Path("evo/organisms/microgpt/c")

setup(
    ext_modules=[
        # A plain C library for ctypes, so it needs no Python headers.
        Extension(
            "evo.organisms.microgpt._native",
            sources=sorted(map(str, SOURCE.glob("*.c"))),
            depends=sorted(map(str, SOURCE.glob("*.h"))),
            extra_compile_args=["-std=gnu11", "-O3", "-g0", "-ffp-contract=fast", "-fno-math-errno"],
            libraries=["m"],
            optional=True,
        )
    ]
)
