"""One of two processes of a job. It logs its batches, and goes on from its checkpoint.

ranks.py FRAMEWORK FOLDER RANK PORT LAST_STEP
"""

import json
import os
import signal
import sys
from pathlib import Path

import rwrl_data as rd

framework, folder, rank, port, last = sys.argv[1], Path(sys.argv[2]), *map(int, sys.argv[3:])
if framework == "torch":
    import torch.distributed

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = f"file://{folder}/meeting_{port}"
    torch.distributed.init_process_group("gloo", store, rank=rank, world_size=2)
else:
    import jax

    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )

sources = [
    rd.chunks(rd.load(folder / "a"), 2),
    rd.stream(folder / "b", 3, view=lambda x: rd.chunks(x, 2), shard="auto"),
]
loader = rd.mix(sources, [1, 1], 4, shard="auto")
loader = loader.to_torch() if framework == "torch" else loader.to_jax()
checkpoint, done = folder / f"state_{rank}.json", 0
if checkpoint.exists():
    done, state = json.loads(checkpoint.read_text())
    loader.set_state(state)
for step in range(done + 1, 9):
    actions = next(loader).action[:, 0, 0]
    print(json.dumps([step, actions.tolist()]), flush=True)
    if step % 3 == 0:
        checkpoint.write_text(json.dumps([step, loader.get_state()]))
    if framework == "torch":
        torch.distributed.all_reduce(actions)
    if step == last:
        os.kill(os.getpid(), signal.SIGKILL)
