"""What any model makes of a batch of its inputs."""

from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float

from launch.runtime.console import UserError


class Outputs(NamedTuple):
    """What the model does not have is None. `latent` is a GP's mean and variance."""

    log_probs: Float[np.ndarray, "N K"]
    latent: tuple[Float[np.ndarray, "N K"], Float[np.ndarray, "N K"]] | None
    features: Float[np.ndarray, "N D"] | None

    def checked(self) -> Self:
        if np.isnan(self.log_probs).any():
            raise UserError(
                "The model predicts NaN. In a new workdir, a lower learning rate may help, or a "
                "larger config.ridge."
            )
        return self
