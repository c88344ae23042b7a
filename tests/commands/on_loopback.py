"""`launch.train`, with its CPU collectives on loopback whatever the machine's name resolves to."""

import functools

from jaxlib import _jax

from launch import train
from launch.runtime import command


def main():
    _jax.make_gloo_tcp_collectives = functools.partial(
        _jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
    )
    command.run(train.main, preallocate=True)


if __name__ == "__main__":
    main()
