"""The size past which neither format can hold a model."""

from launch.runtime.console import UserError

MOST_BYTES = 2**31 - 2**24
"""Protocol Buffers and FlatBuffers stop at 2 GiB, and the weights are not all that a file holds."""


def require_small(num_bytes: int) -> None:
    if num_bytes > MOST_BYTES:
        raise UserError(
            f"The model takes {num_bytes / 2**30:.2f} GiB, and an exported file must be under 2 "
            "GiB. Train with a smaller backbone or network, or a lower config.num_inducing."
        )
