"""Copies many small results from the device to the host with a single sync."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class Readback:
    def __init__(self) -> None:
        self._pending: list[tuple[Tensor, Callable[[Any], None]]] = []

    def later(self, tensor: Tensor, receive: Callable[[Any], None]) -> None:
        """Queues `tensor` for the next `fetch`, which passes it to `receive` as nested lists.

        Token ids may arrive as float64 values, which represent them exactly.
        """
        self._pending.append((tensor, receive))

    def fetch(self) -> None:
        pending, self._pending = self._pending, []
        if len(pending) < 2:
            for tensor, receive in pending:
                receive(tensor.tolist())
            return
        values = torch.cat([tensor.flatten().double() for tensor, _ in pending]).cpu().numpy()
        for tensor, receive in pending:
            receive(values[: tensor.numel()].reshape(tensor.shape).tolist())
            values = values[tensor.numel() :]
