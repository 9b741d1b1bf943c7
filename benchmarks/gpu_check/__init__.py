"""`make gpu-check`: the GPU tests and the GPU benchmark, on a machine with PyTorch and no Java or network.

What `__main__` imports needs only the standard library, because it runs before the gathered wheels are installed.
"""
