"""The readers that a plain install leaves out."""


def how_to_install(extra: str = "formats") -> str:
    """pip finds the extra in the installed package, wherever that came from."""
    return f'Reading it needs the "{extra}" extra: pip install "bda-jax[{extra}]".'
