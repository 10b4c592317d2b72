"""Reading tensors from a device without making the host wait at once."""

from collections.abc import Iterable

import torch
from torch import Tensor


class HostCopy:
    """Tensors on their way to the host. Those that are there already are not copied."""

    def __init__(self, tensors: Iterable[Tensor], device: torch.device) -> None:
        self._tensors = [tensor.detach().to("cpu", non_blocking=True) for tensor in tensors]
        on_gpu = device.type == "cuda"
        self._arrived = torch.cuda.current_stream(device).record_event() if on_gpu else None

    def wait(self) -> list[Tensor]:
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._tensors
