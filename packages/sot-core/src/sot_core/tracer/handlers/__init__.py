"""What built-in functions and Paddle's own mean to the tracer. Importing this registers them."""

from sot_core.tracer.handlers import (  # noqa: F401
    access,
    arrays,
    caches,
    class_statements,
    classes,
    custom_gradients,
    functions,
    helpers,
    identity,
    instances,
    introspection,
    items,
    iterators,
    mappings,
    numbers,
    operators,
    process,
    saved,
    sequences,
    sets,
    shortcuts,
    tensors,
    training,
)
from sot_core.tracer.polyfills import builtins, containers, itertools, library, numpy, paddle  # noqa: F401
