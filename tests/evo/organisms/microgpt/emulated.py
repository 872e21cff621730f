"""The native kernel for other processors: ARM under qemu-user, and 16 lanes on AVX2."""

import ctypes
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np

from evo.organisms.microgpt import native
from evo.organisms.microgpt.cores import Cores
from evo.organisms.microgpt.model import CONTEXT
from tests import support

COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"
INCLUDE = f"-I{Path(native.__file__).with_name('c')}"


def flags():
    return re.findall(r'"(-[\w=+-]+)"', (support.ROOT / "setup.py").read_text())


def compiled(folder):
    support.need(shutil.which(COMPILER) and shutil.which(EMULATOR), f"it needs {COMPILER} and {EMULATOR}")
    source = Path(__file__).with_name("piped.c")
    subprocess.run([COMPILER, *flags(), INCLUDE, "-static", source, "-lm", "-o", folder / "arm"], check=True)
    return folder / "arm"


def in_halves(folder):
    support.need(native.library() and native.library().most_lanes() > 4, "it needs the kernel for AVX2")
    source, built = Path(__file__).with_name("halves.c"), folder / "halves.so"
    subprocess.run(
        ["gcc", *flags(), INCLUDE, "-Wno-psabi", "-shared", "-fPIC", source, "-lm", "-o", built], check=True
    )
    return ctypes.CDLL(built)


class ArmKernel(native.NativeKernel):
    def __init__(self, program):
        self._program, self._cores = program, Cores(1, lambda: None)

    def _calls(self, *arguments):
        yield lambda: self._call(*arguments)

    def _call(self, name, model, sequences, rows, *more):
        given, tokens = model.structure, np.ascontiguousarray(sequences, np.int8)
        head = np.array([given.vocabulary, given.width, given.layers, given.heads, *tokens.shape], np.int32)
        layers = [times * given.width for times in (3, 1, 4, 4)] * given.layers
        sizes = [4 * given.width * side for side in (given.vocabulary, CONTEXT, *layers, given.vocabulary)]
        parts = [(array.ctypes.data, array.nbytes) for array in (head, tokens, rows)]
        parts[1:1] = [(given.weights[index], size) for index, size in enumerate(sizes)]
        for adam in (reference._obj for reference in more):
            parts += [
                (ctypes.addressof(adam), 48),
                (adam.first, 4 * model.size),
                (adam.second, 4 * model.size),
            ]
        sent = b"".join(ctypes.string_at(*part) for part in parts)
        command = [EMULATOR, self._program, name]
        answer = subprocess.run(command, input=sent, stdout=subprocess.PIPE, check=True).stdout
        assert len(answer) == len(sent)
        for address, size in parts:
            ctypes.memmove(address, answer, size)
            answer = answer[size:]
