"""The report's section on an outside generator's images."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from bda_jax.algorithms.outside_samples import label_posterior, random_label_rate
from launch.report.run import Run, cards

_MOST_EXAMINED = 5000
_MOST_SHOWN = 24


def least_trusted(run: Run) -> dict[str, Any] | None:
    """Return the rate of wrong labels, and the images whose labels are least likely to be right."""
    if (synthetic := run.data.synthetic) is None:
        return None
    examined = synthetic.take(np.random.RandomState(0).permutation(len(synthetic))[:_MOST_EXAMINED])
    log_probs, labels = run.predictor.judge(examined.images).log_probs, examined.labels
    given = jnp.asarray(log_probs), jnp.asarray(labels)
    rate = random_label_rate(*given, jnp.ones(len(labels), bool))
    trust = np.asarray(label_posterior(*given, rate))[np.arange(len(labels)), labels]
    return {
        "examined": len(examined),
        "wrong": float(np.mean(1 - trust)),
        "cards": cards(np.argsort(trust, kind="stable")[:_MOST_SHOWN], log_probs, examined),
    }
