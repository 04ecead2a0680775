"""The bridge to Paddle's tensors and autograd, which the native and the static backend share.

It has two routes. The quick one calls Paddle's C++ directly, and is taken only on a build of
Paddle that has passed ``probe``. The other goes through Python.
"""
