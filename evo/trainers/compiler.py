"""`torch.compile`, used so that a result never depends on what the process has compiled before.

Left alone, torch compiles again whenever a guard fails, and gives up after a few times. Whether a birth ran
compiled would then depend on the births before it. So graphs are made only in a warm-up, which is the same on
every worker. Afterwards a call that fits none of them runs eagerly.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, ClassVar

import torch

from evo.trainers.torch_internals import inductor_options


class Compiler:
    _warm: ClassVar["Compiler | None"] = None
    """The one whose graphs torch holds. Its cache belongs to the process, which may open several runs."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.is_warming_up = False

    @property
    def is_warm(self) -> bool:
        return Compiler._warm is self

    def compiled(
        self,
        function: Callable[..., Any],
        *,
        replay: bool,
        whole: bool = False,
        rewrite: Callable[[torch.fx.Graph], None] | None = None,
    ) -> Callable[..., Any]:
        """With `replay`, a GPU replays the function as a CUDA graph. `whole` forbids graph breaks."""
        options = inductor_options(replay=replay and self._device.type == "cuda", rewrite=rewrite)
        return torch.compile(function, dynamic=False, fullgraph=whole, options=options)

    @contextmanager
    def warming_up(self) -> Iterator[None]:
        """Drop all graphs, and let the block compile new ones."""
        Compiler._warm, self.is_warming_up = None, True
        torch.compiler.reset()
        try:
            yield
        finally:
            self.is_warming_up = False
        Compiler._warm = self

    def training(self) -> AbstractContextManager[object]:
        """Enter this around all calls of compiled functions."""
        if self.is_warming_up:
            return nullcontext()
        stance: AbstractContextManager[object] = torch.compiler.set_stance("eager_on_recompile")
        return stance

    def begin_step(self) -> None:
        """Let a CUDA graph reuse the memory of the last step's outputs and gradients."""
        torch.compiler.cudagraph_mark_step_begin()
