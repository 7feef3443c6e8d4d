"""A patch that makes SimpleCPUOffloadConnector's stores read their source out of stream order.

The store stream still waits for the model, but CUDA does not apply that wait to such a read.
"""

from vllm.v1.simple_kv_offload import copy_backend

copy_backend.CU_MEMCPY_SRC_ACCESS_ORDER_STREAM = copy_backend.CU_MEMCPY_SRC_ACCESS_ORDER_ANY
