"""torch's recurrent layers as loops over time, since vmap has no rule for their fused kernels."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from evo.trainers.faults import Unstackable
from evo.trainers.torch_internals import FLAT_WEIGHTS

State = tuple[Tensor, ...]
"""The hidden state, and for an LSTM the cell state."""
Rule = Callable[[Tensor, Tensor, State], State]
"""Returns the next state, from the linear maps of the input and of the hidden state."""


@contextmanager
def unflattened(model: nn.Module) -> Iterator[None]:
    """Such a layer lists its weights anew once they are swapped, and on a GPU would move them for cuDNN."""
    kept = [(vars(part), vars(part).copy()) for part in model.modules() if isinstance(part, nn.RNNBase)]
    for attributes, _ in kept:
        attributes["flatten_parameters"] = lambda: None
    try:
        yield
    finally:
        for attributes, before in kept:
            del attributes["flatten_parameters"]
            attributes |= {key: before[key] for key in FLAT_WEIGHTS}


def _lstm(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    input_gate, forget_gate, candidate, output_gate = (from_input + from_hidden).chunk(4, -1)
    cell = forget_gate.sigmoid() * state[1] + input_gate.sigmoid() * candidate.tanh()
    return output_gate.sigmoid() * cell.tanh(), cell


def _gru(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    sizes = [2 * state[0].shape[-1], state[0].shape[-1]]
    (from_input_gates, from_input), (from_hidden_gates, from_hidden) = (
        from_input.split(sizes, -1),
        from_hidden.split(sizes, -1),
    )
    reset, update = (from_input_gates + from_hidden_gates).sigmoid().chunk(2, -1)
    new = (from_input + reset * from_hidden).tanh()
    return (new + update * (state[0] - new),)


def _tanh(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    return ((from_input + from_hidden).tanh(),)


def _relu(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    return ((from_input + from_hidden).relu(),)


def _state(given: Tensor | Sequence[Tensor]) -> State:
    return (given,) if isinstance(given, Tensor) else tuple(given)


def _cell(
    rule: Rule,
    input: Tensor,
    hx: Tensor | Sequence[Tensor],
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> Tensor | State:
    state = _state(hx)
    state = rule(functional.linear(input, w_ih, b_ih), functional.linear(state[0], w_hh, b_hh), state)
    return state[0] if isinstance(hx, Tensor) else state


def _layers(rule: Rule, input: Tensor, hx: Any, weights: Sequence[Tensor], *options: Any) -> State:
    """Return the outputs, and then each part of the last states, as `torch.lstm` and its like do."""
    if isinstance(weights, Tensor) or not isinstance(options[0], bool):
        raise Unstackable("it packs its sequences: pad them")
    has_bias, depth, dropout, training, bidirectional, batch_first = options
    ways, lasts = 1 + bidirectional, list[State]()
    each = len(weights) // (depth * ways)
    x = input.transpose(0, 1) if batch_first else input
    for layer in range(depth):
        outputs = []
        x = functional.dropout(x, dropout, training and layer > 0)
        for way in range(ways):
            index = layer * ways + way
            first = tuple(part[index] for part in _state(hx))
            own = weights[index * each : (index + 1) * each]
            output, last = _sweep(rule, x, first, own, has_bias, direction=1 - 2 * way)
            outputs.append(output)
            lasts.append(last)
        x = torch.cat(outputs, -1) if bidirectional else outputs[0]
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*lasts, strict=True))


def _sweep(
    rule: Rule, x: Tensor, state: State, weights: Sequence[Tensor], has_bias: bool, direction: int
) -> tuple[Tensor, State]:
    w_ih, w_hh, *rest = weights
    b_ih, b_hh, *projection = rest if has_bias else (None, None, *rest)
    outputs = []
    for from_input in functional.linear(x, w_ih, b_ih).unbind()[::direction]:
        state = rule(from_input, functional.linear(state[0], w_hh, b_hh), state)
        if projection:
            state = functional.linear(state[0], weights[-1]), *state[1:]
        outputs.append(state[0])
    return torch.stack(outputs[::direction]), state


REPLACEMENTS: dict[object, Callable[..., Any]] = {
    getattr(torch, name + ending): partial(function, rule)
    for name, rule in {"lstm": _lstm, "gru": _gru, "rnn_tanh": _tanh, "rnn_relu": _relu}.items()
    for ending, function in (("", _layers), ("_cell", _cell))
}
