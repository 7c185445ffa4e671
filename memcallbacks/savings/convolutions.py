"""The CPU's plain convolution, which unfolds its input into a matrix. Torch uses it where oneDNN is not."""

import math
from collections.abc import Iterator

from memcallbacks.savings.step import Life, Op

_LEAST_FOR_ONEDNN = 20_480  # in `ConvParams::use_mkldnn`, over the first four dimensions of one sample


def unfolded_count(op: Op) -> int:
    """The number of elements in that matrix; 0 if the op is no convolution that needs one."""
    if op.name not in ("aten::conv1d", "aten::conv2d", "aten::conv3d"):
        return 0
    weight = next(
        (each for each in op.reads if each.category == "parameter" and each.shape and each.shape[2:]), None
    )
    outputs = [
        each for each in op.makes if each.count and any(read.phase == "forward" for read in each.readers)
    ]
    if not (weight and weight.shape and outputs) or math.prod(weight.shape[2:]) == 1:
        return 0
    return outputs[0].count * weight.count // weight.shape[0] ** 2


def unfolds_one_sample(op: Op) -> bool:
    """Whether a float32 convolution would leave oneDNN with a batch of one."""
    shapes = {each.category == "parameter": each.shape for each in op.reads if each.shape and each.shape[3:]}
    if len(shapes) < 2:
        return False
    weight, data = shapes[True], shapes[False]
    return weight[1] == data[1] and min(weight[-2:]) <= 3 and math.prod(data[1:4]) <= _LEAST_FOR_ONEDNN


def unfolding(op: Op, size: float) -> Iterator[Life]:
    """The matrix in the op, and again in its backward."""
    for each in (op, *op.backward[:1]):
        yield Life(size, each.start, each.end)
