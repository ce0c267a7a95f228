"""Run as a program: a Ray cluster of two nodes on loopback, which prints its address and lasts until stdin closes.

Each node has a temporary folder of its own, and claims the first GPU, whether or not the machine has one.
"""

import os
import sys
from unittest import mock

from ray._private.node import Node
from ray.cluster_utils import Cluster

# Even with usage reporting off, the dashboard's process asks the cloud metadata addresses where it is.
mock.patch.object(Node, "start_api_server").start()

cluster, folder = Cluster(), sys.argv[1]
for name in ("a", "b"):
    os.environ["TMPDIR"] = os.path.join(folder, name)
    os.mkdir(os.environ["TMPDIR"])
    os.chdir(os.environ["TMPDIR"])
    head = {"no_monitor": True, "include_dashboard": False} if name == "a" else {}
    cluster.add_node(
        num_cpus=1,
        num_gpus=1,
        object_store_memory=80 << 20,
        node_ip_address="127.0.0.1",
        include_log_monitor=False,
        **head,
    )
print(cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()
