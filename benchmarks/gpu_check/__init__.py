"""`make gpu-check`: the GPU tests and the GPU benchmark, on a machine with PyTorch and no Java or network.

These modules import only the standard library, because they run before the gathered wheels are installed.
"""
