"""A training step as CUDA graphs, one for each shape of batch. A replay costs Python no time."""

from collections.abc import Callable

import torch

from evo.organisms.huggingface.task import Batch, Shape
from evo.trainers.faults import is_device_side_assert, is_out_of_memory

Step = Callable[[Batch], None]
"""It leaves its results in tensors that stay where they are, and changes nothing else."""


def rounded_up(shape: Shape, most: Shape) -> Shape:
    """Round each size up to a power of 2 or one and a half times that, so that a run needs few graphs."""

    def rounded(size: int) -> int:
        unit = 1 << max(size.bit_length() - 2, 0)
        return -(-size // unit) * unit

    return Shape(*(min(rounded(size), limit) for size, limit in zip(shape, most, strict=True)))


class Graphs:
    """A replay may round otherwise than the step itself, so a shape is captured before its first use."""

    def __init__(self, step: Step) -> None:
        self._step = step
        self._captured: dict[tuple[torch.Size, ...], tuple[Batch, Callable[[], None]] | None] = {}
        self._pool: tuple[int, int] | None = None

    def prepared(self, batch: Batch) -> Callable[[], None]:
        """Return a function that takes the step on this batch. Seed the generators after this call."""
        shapes = batch.tokens.shape, batch.targets.shape
        if shapes not in self._captured:
            fixed = Batch._make(None if tensor is None else tensor.clone() for tensor in batch)
            replay = self._capture(lambda: self._step(fixed))
            self._captured[shapes] = (fixed, replay) if replay else None
        captured = self._captured[shapes]
        if captured is None:
            return lambda: self._step(batch)
        for tensor, values in zip(captured[0], batch, strict=True):
            if tensor is not None and values is not None:
                tensor.copy_(values)
        return captured[1]

    def _capture(self, step: Callable[[], None]) -> Callable[[], None] | None:
        """Return None for a model whose code waits for the device, which is so on every worker."""
        main, side, graph = torch.cuda.current_stream(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
        side.wait_stream(main)
        with torch.cuda.stream(side):
            step()  # The libraries make their workspaces and choose their kernels.
        main.wait_stream(side)
        try:
            # The outer block restores the stream if capturing fails. Other threads go on copying checkpoints.
            with (
                torch.cuda.stream(side),
                torch.cuda.graph(graph, self._pool, side, capture_error_mode="thread_local"),  # type: ignore[arg-type]
            ):
                step()
        except RuntimeError as error:
            if is_out_of_memory(error) or is_device_side_assert(error):
                raise
            return None
        self._pool = graph.pool()  # The graphs never run at once, and keep nothing in it between steps.
        return graph.replay
