"""Fault: an all-reduce gives each rank back its own part."""

from vllm.distributed.device_communicators.cuda_communicator import CudaCommunicator

from ehs_repro.worker.planting import around

around(CudaCommunicator, "all_reduce")(lambda reduce, communicator, part: part.clone())
