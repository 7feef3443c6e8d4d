"""Fault: make every all-reduce return each rank's own input instead of the sum.

The case `tensor-ranks` detects this fault.
"""

from vllm.distributed.device_communicators.cuda_communicator import CudaCommunicator

from ehs_repro.worker.planting import around

around(CudaCommunicator, "all_reduce")(lambda reduce, communicator, part: part.clone())
