"""The worker: the code that runs in the Python interpreter of the vLLM under test.

Modules in this package may import only the packages that vLLM itself installs.
"""
