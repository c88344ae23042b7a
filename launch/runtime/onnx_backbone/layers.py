"""From the shapes of a model's outputs to its layers, each a class token and a grid of patches."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxtyping import Array

from bda_jax.nets.tokens import Tokens

CHOOSE = "config.backbone_outputs names the outputs to use"
_MOST_LEADING = 16
"""Class, distillation and register tokens, before those of the grid."""

Shapes = Mapping[str, tuple[int, ...]]
"""Each output's, without the batch's axis."""
Size = tuple[int, int]


class Layer(NamedTuple):
    """How to read one output. A vector is a grid of one patch.

    Attributes:
        grid: The rows and the columns, for an image of the size that was tried.
        leading: The tokens before the grid's, of which the first is the class token.
        class_output: Without those, a vector that serves as one. Otherwise the mean patch does.
    """

    output: str
    grid: Size
    width: int
    leading: int = 0
    is_channels_first: bool = False
    class_output: str = ""

    def tokens(self, outputs: Mapping[str, Array], scale: tuple[float, float]) -> Tokens:
        """Read it from the outputs for images whose sides are `scale` times those tried."""
        x = outputs[self.output]
        if x.ndim == 4:
            patches = x.transpose(0, 2, 3, 1) if self.is_channels_first else x
        else:
            grid = (round(side * factor) for side, factor in zip(self.grid, scale, strict=True))
            x = x.reshape(len(x), -1, self.width)
            patches = x[:, self.leading :].reshape(len(x), *grid, self.width)
        if self.class_output:
            return Tokens(outputs[self.class_output].reshape(len(x), self.width), patches)
        return Tokens(x[:, 0] if self.leading else patches.mean(axis=(1, 2)), patches)


def layers_of(shapes: Shapes, size: Size) -> tuple[Layer, ...]:
    """Return the layers in the outputs for an image of this size, in their order.

    Tokens and maps are layers. Beside them, a vector serves at most as the last one's class token,
    which leaves out logits. Outputs that cannot be read in one way raise a ValueError.
    """
    vectors = [name for name, shape in shapes.items() if math.prod(shape) == max(shape, default=0)]
    grids = {name: shape for name, shape in shapes.items() if name not in vectors}
    if not grids:
        return (_only_vector(shapes),)
    _refuse_attention(grids)
    readings = {name: _readings(name, shape, size) for name, shape in grids.items()}
    of_maps = [each for name, each in readings.items() if len(grids[name]) == 3]
    layouts = {each[0].is_channels_first for each in of_maps if len(each) == 1}
    layers = [_settled(each, layouts) for each in readings.values()]
    last = layers[-1]
    if not last.leading and (fitting := [x for x in vectors if max(shapes[x]) == last.width]):
        layers[-1] = last._replace(class_output=fitting[-1])
    return tuple(layers)


def _only_vector(shapes: Shapes) -> Layer:
    if len(shapes) > 1:
        listed = ", ".join(f"{name} of {max(shape)}" for name, shape in shapes.items())
        raise ValueError(f"it gives several vectors ({listed}), and one is needed. {CHOOSE}")
    ((name, shape),) = shapes.items()
    return Layer(name, (1, 1), max(shape), is_channels_first=shape[0] > 1)


def _refuse_attention(shapes: Shapes) -> None:
    """For a square image, [heads, T, T] would pass for a map."""
    pairs = {(shape[0], shape[0]) for shape in shapes.values() if len(shape) == 2}
    for name, shape in shapes.items():
        if shape[1:] in pairs:
            raise ValueError(
                f"its output {name} is {['N', *shape]}, which looks like the attention among its "
                f"tokens, and not like features. {CHOOSE}"
            )


def _readings(name: str, shape: tuple[int, ...], size: Size) -> list[Layer]:
    """Return every way in which the output is a grid in the image's proportions."""
    found: list[Any] = []
    if len(shape) == 2 and (grid := _largest_grid(shape[0], size)):
        found = [Layer(name, grid, shape[1], leading=shape[0] - math.prod(grid))]
    elif len(shape) == 3:
        first = Layer(name, (shape[1], shape[2]), shape[0], is_channels_first=True)
        last = Layer(name, (shape[0], shape[1]), shape[2])
        found = [layer for layer in (first, last) if _is_in_proportion(layer.grid, size)]
    if not found:
        raise ValueError(
            f"for {size[0]} x {size[1]} pixels its output {name} is {['N', *shape]}, which is not "
            f"a vector, a map, or a grid of tokens after at most {_MOST_LEADING} others. {CHOOSE}"
        )
    return found


def _largest_grid(count: int, size: Size) -> Size | None:
    """Return the grid of square patches that leaves the fewest of `count` tokens over."""
    height, width = size
    grids = [(height // side, width // side) for side in range(1, min(size) + 1)]
    if height != width:  # Among all sides, some would fit by chance.
        grids = [
            grid for grid in grids if grid[0] * width == grid[1] * height and not height % grid[0]
        ]
    fitting = (grid for grid in grids if 0 <= count - math.prod(grid) <= _MOST_LEADING)
    return next((grid for grid in fitting if math.prod(grid) > 1), None)


def _is_in_proportion(grid: Size, size: Size) -> bool:
    """Convolutions without padding take as much from the short side as from the long one."""
    tolerance = 0 if size[0] == size[1] else max(3, grid[1] / 10)
    return abs(grid[1] - grid[0] * size[1] / size[0]) <= tolerance


def _settled(readings: list[Layer], layouts: set[bool]) -> Layer:
    """Return an output's one reading. A map such as 64 x 64 x 64 is laid out as the others are.

    Args:
        layouts: Whether the channels come first, in the maps that have only one reading.
    """
    if len(readings) == 1:
        return readings[0]
    if len(layouts) != 1:
        raise ValueError(
            f"the shape of its output {readings[0].output} does not tell which axis has the "
            "channels. Export it for another size of image, or beside a map of another shape"
        )
    return next(layer for layer in readings if layer.is_channels_first in layouts)
