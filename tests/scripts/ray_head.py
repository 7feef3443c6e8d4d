"""Start a Ray cluster on loopback, print its address, and run until standard input closes."""

import sys

import ray
from ray._private.node import Node

# Disable Ray's API server, which queries cloud metadata addresses even with usage statistics off.
assert hasattr(Node, "start_api_server")
Node.start_api_server = lambda *args, **kwargs: None

cluster = ray.init(
    "local", num_cpus=2, num_gpus=0, include_dashboard=False, object_store_memory=100 << 20
)
print(cluster.address_info["gcs_address"], flush=True)
sys.stdin.read()
ray.shutdown()
