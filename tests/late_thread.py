"""`pretrain.py`, where a thread of gloo waits for the GIL just as Python begins to finalise."""

import atexit
import ctypes
import os
import sys
import time

LATE = os.environ["RANK"] == "1"
if LATE:
    # Registered before torch's, so it runs last. PyDLL keeps the GIL while rank 0 exits.
    atexit.register(ctypes.PyDLL(None).sleep, 4)


class Lingering:
    """Lets that thread have its turn during the finalisation."""

    def __del__(self, sleep=time.sleep):
        sleep(1)


def main():
    import torch
    import torch.distributed as dist

    from ziphubert.cli.main import main

    def leave():
        # Nobody answers, so the thread frees the tensor once rank 0 has gone.
        dist.all_reduce(torch.ones(1), async_op=True)
        sys.modules["lingering"] = Lingering()

    dist.destroy_process_group = leave if LATE else lambda: time.sleep(1)
    main(["pretrain", *sys.argv[1:]])


main()
