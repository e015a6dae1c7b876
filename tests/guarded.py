"""Random shapes and layouts, and tensors with guard bytes around them."""

import math

import torch
from hypothesis import strategies as st

GUARD = 64
FILL = 0xA5

sizes = st.one_of(st.integers(0, 9), st.sampled_from([31, 33, 127, 128, 129, 255, 257, 1025]))
shapes = st.lists(sizes, max_size=3).filter(lambda shape: math.prod(shape) < 70_000)
# The order of dimensions in memory, the distance between elements, and the offset.
layouts = st.one_of(
    st.just((0, 1, 0)),
    st.tuples(st.just(0), st.just(1), st.integers(0, 9)),
    st.tuples(st.integers(0, 2), st.integers(1, 3), st.integers(0, 9)),
)


class Guarded:
    """A tensor in the middle of a buffer whose other bytes must not change."""

    def __init__(self, values, layout, device):
        rotation, spacing, offset = layout
        strides, stride = [0] * values.dim(), spacing
        for d in reversed(range(values.dim())):
            d = (d + rotation) % values.dim()
            strides[d], stride = stride, stride * max(values.shape[d], 1)
        length = (2 * GUARD + offset + stride) * values.element_size()
        self.buffer = torch.full((length,), FILL, dtype=torch.uint8, device=device)
        self.tensor = self.buffer.view(values.dtype).as_strided(
            values.shape, strides, GUARD + offset
        )
        self.blank = self.tensor.clone()
        self.tensor.copy_(values)

    def assert_intact(self):
        self.tensor.copy_(self.blank)
        assert self.buffer.eq(FILL).all()
