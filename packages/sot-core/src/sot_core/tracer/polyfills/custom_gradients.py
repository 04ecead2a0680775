"""``PyLayer.apply`` in plain Python."""

from __future__ import annotations

from typing import Any

import paddle

from sot_core.tracer.polyfills import for_real


class _Context(paddle.autograd.PyLayerContext):
    def __init__(self) -> None:
        self.container: Any = None
        self.non_differentiable: Any = ()
        self.not_inplace_tensors: Any = ()
        self.materialize_grads = True


def apply_layer(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Only ever traced, as it is indivisible."""
    context = _Context()
    with paddle.no_grad():
        returned = layer.forward(context, *args, **kwargs)
    is_sequence = isinstance(returned, (list, tuple))
    begun = begin_backward(
        context,
        (*args, *kwargs.values()),
        returned if is_sequence else (returned,),
        context.non_differentiable,
        context.not_inplace_tensors,
    )
    if begun is None:
        return returned
    pending, results, plain_seeds, seeds = begun
    if len(seeds) > 1 and not context.materialize_grads:
        for_real(layer.apply)
    # The real pass may run with or without `create_graph`, and must do the same either way.
    with paddle.no_grad():
        gradients = layer.backward(context, *_copies(plain_seeds))
    end_plain_backward(pending, _as_tuple(gradients))
    end_backward(pending, layer.__name__, _as_tuple(layer.backward(context, *_copies(seeds))))
    if not is_sequence:
        return results[0]
    return list(results) if isinstance(returned, list) else results


def _copies(seeds: Any) -> list[Any]:
    """A backward pass may change its gradients in place."""
    return [seed.clone() for seed in seeds]


def _as_tuple(gradients: Any) -> Any:
    return gradients if type(gradients) is tuple else (gradients,)


def begin_backward(context: Any, given: Any, returned: Any, constant: Any, copied: Any) -> Any:
    """From here on, statements belong to the backward pass."""


def end_plain_backward(pending: Any, gradients: Any) -> None:
    """Takes the statements of the backward pass out again, and remembers what they do."""


def end_backward(pending: Any, name: str, gradients: Any) -> None:
    """Moves the statements of the backward pass into a graph of their own."""
