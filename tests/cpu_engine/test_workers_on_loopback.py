"""Workers on a card meet at a TCP store. These start one as vLLM does, with gloo for NCCL."""

import contextlib
import os
import subprocess
import sys

import pytest

from everytoken.launch.command import plan_launch
from tests.support.real_engine import free_port
from tests.support.sockets import LOOPBACK, listening_addresses

WORKER = """
import sys, torch, everytoken_engine
everytoken_engine.register()
everytoken_engine.register()
address, rank, ranks = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
torch.distributed.init_process_group("gloo", address, rank=rank, world_size=ranks)
total = torch.tensor(rank + 1)
torch.distributed.all_reduce(total)
print(total.item(), flush=True)
sys.stdin.read()
torch.distributed.destroy_process_group()
"""


@pytest.mark.parametrize("ranks", [1, 2])
def test_workers_meet_on_loopback_with_the_kernels_off_too(ranks):
    env = plan_launch("m", [], None, {**os.environ, "EVERYTOKEN_KERNELS": "off"}).env
    command = [sys.executable, "-c", WORKER, f"tcp://127.0.0.1:{free_port()}"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with contextlib.ExitStack() as stack:
        workers = []
        for rank in range(ranks):
            worker = subprocess.Popen([*command, str(rank), str(ranks)], env=env, **pipes)
            workers.append(stack.enter_context(worker))
            stack.callback(worker.kill)
        for worker in workers:
            total = next(line for line in worker.stdout if line.strip().isdecimal())
            assert int(total) == sum(range(ranks + 1))
        assert listening_addresses([worker.pid for worker in workers]) == {LOOPBACK}
        for worker in workers:
            worker.stdin.close()
        assert [worker.wait(60) for worker in workers] == [0] * ranks
