"""A variational GP behind the `Classifier` interface."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from bda_jax._core.checks import require_at_least
from bda_jax.gp.deep import DeepGP, as_deep
from bda_jax.gp.layers import SparseGP
from bda_jax.interfaces import Classifier, Keys, Metrics, ModelState, Moments


def as_classifier(
    model: SparseGP | DeepGP | Callable[[PRNGKeyArray, Array], SparseGP | DeepGP],
    *,
    preprocess: Callable[[Array], Array] = jnp.asarray,
    train_samples: int = 16,
    test_samples: int = 256,
    test_paths: int = 8,
) -> Classifier:
    """Wrap a GP as a `Classifier`, which any algorithm can train.

    Give a GP with an output for each class, or a function `(key, inputs) -> GP` that builds one
    from the data.

    The params are a `DeepGP`, the logits are draws of its outputs, and the penalty is its KL term,
    so an algorithm's objective is the negative ELBO under a softmax likelihood. `apply_exact`
    samples hidden layers with their full covariance, which makes that a bound at any depth.

    Args:
        preprocess: From images in [-1, 1] to the GP's inputs. By default, they are the same.
        train_samples: Draws of the logits in training, all on one path through the hidden layers.
        test_samples: Draws of the logits otherwise.
        test_paths: The number of paths that those draws are divided among.
    """
    require_at_least(
        1, train_samples=train_samples, test_samples=test_samples, test_paths=test_paths
    )

    def init(key: PRNGKeyArray, images: ArrayLike) -> tuple[DeepGP, ModelState]:
        params = as_deep(model(key, preprocess(jnp.asarray(images))) if callable(model) else model)
        require_at_least(2, num_outputs=params.layers[-1].num_outputs)
        return params, {}

    def apply(
        full_covariance: bool,
        params: DeepGP,
        state: ModelState,
        keys: Keys,
        images: ArrayLike,
        mask: ArrayLike | None,
        train: bool,
    ) -> tuple[Float[Array, "S B K"], ModelState]:
        params = params.with_full_covariance() if full_covariance else params
        samples, paths = (train_samples, 1) if train else (test_samples, test_paths)
        return params.sample(keys, preprocess(jnp.asarray(images)), samples, num_paths=paths), state

    def latent(params: DeepGP, state: ModelState, keys: Keys, images: ArrayLike) -> Moments:
        """The moments of the mixture over paths."""
        inputs = preprocess(jnp.asarray(images))
        mean, variance = params.predict(keys, inputs, num_paths=test_paths)
        return mean.mean(0), variance.mean(0) + mean.var(0)

    return Classifier(
        init,
        functools.partial(apply, False),
        DeepGP.kl,
        _summary,
        has_batch_statistics=False,
        apply_exact=functools.partial(apply, True),
        latent=latent,
    )


def _summary(params: DeepGP) -> Metrics:
    summary = {f"kl_layer_{number}": layer.kl() for number, layer in enumerate(params.layers, 1)}
    location = getattr(params.layers[-1].kernel, "location", None)
    if (lengthscale := getattr(location, "lengthscale", None)) is not None:
        summary["location_lengthscale"] = jnp.mean(lengthscale)
    return summary
