"""Softmax along the last axis."""

from torch import Tensor

import warpsmith as ws


class LigerSoftmaxFunction:
    @staticmethod
    def apply(input_: Tensor) -> Tensor:
        return ws.softmax(input_)
