"""The primitives, by family. Each has a function that builds its nodes, and a record.

Nodes have shapes but no strides: the scheduler chooses every layout. A node's ``attrs`` are named
after its function's parameters. Sizes and constants may be symbolic, so call these functions inside
``symbols.recording()``. In a gradient's rule, ``g`` is the gradient of the node ``y``.
"""
