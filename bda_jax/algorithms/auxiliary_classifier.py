"""AC-GAN (Odena et al., 2017): one network both classifies and authenticates."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from bda_jax._core import losses
from bda_jax._core.checks import require_at_least, require_fraction
from bda_jax._core.parallel import batch_mean, fold_keys, image_keys
from bda_jax.algorithms import estimators, learning, synthesis
from bda_jax.algorithms.learning import Evaluation, Stream
from bda_jax.augmentations import Augmentation, LabelAugmentation
from bda_jax.augmentations.base import augment
from bda_jax.interfaces import (
    Algorithm,
    Batch,
    Classifier,
    Classify,
    Generator,
    Metrics,
    ModelState,
    Moments,
    Params,
    Scalar,
    TrainState,
)


def acgan(
    discriminator: Classifier,
    generator: Generator,
    *,
    num_train: int,
    num_classes: int,
    discriminator_optimizer: optax.GradientTransformation,
    generator_optimizer: optax.GradientTransformation,
    synthetic_ratio: int = 1,
    class_frequencies: Float[ArrayLike, " K"] | None = None,
    augmentation: Augmentation | LabelAugmentation | None = None,
    label_smoothing: float = 0.0,
    axis_name: str | None = None,
) -> Algorithm:
    """Build the algorithm that trains an auxiliary classifier GAN (AC-GAN).

    This baseline of Tran et al.'s figure 5 has GMCEM's losses on one shared network.

    The discriminator has K + 1 outputs: the class logits, then the log odds that the image is
    real. It minimises (J_C + J_AG) / 2 + penalty / num_train, and is the state's `classifier`.
    `augmentation` is applied to the real images. The other arguments are those of `gmcem`.
    """
    require_at_least(1, num_train=num_train, synthetic_ratio=synthetic_ratio)
    require_fraction(label_smoothing=label_smoothing)
    if generator.log_prob is not None:
        raise ValueError("acgan needs a generator whose images have gradients, not a log_prob")
    label_logits = synthesis.label_logits(num_classes, class_frequencies)

    def split(
        outputs: Float[Array, "S B outputs"],
    ) -> tuple[Float[Array, "S B outputs-1"], Float[Array, "B"]]:
        if outputs.shape[-1] != num_classes + 1:
            raise ValueError(
                f"expected a discriminator with {num_classes + 1} outputs (the classes, then real "
                f"or not), given {outputs.shape[-1]}"
            )
        return outputs[..., :-1], outputs[..., -1].mean(axis=0)

    def classify(apply: Classify, *arguments: Any) -> tuple[Float[Array, "S B K"], ModelState]:
        outputs, state = apply(*arguments)
        return split(outputs)[0], state

    def latent(*arguments: Any) -> Moments:
        assert discriminator.latent is not None
        mean, variance = discriminator.latent(*arguments)
        return mean[:, :-1], variance[:, :-1]

    def init(key: PRNGKeyArray, batch: Batch) -> TrainState:
        key_for = partial(jax.random.fold_in, key)
        initial = discriminator.init(key_for(Stream.CLASSIFIER), batch.images)
        return TrainState(
            jnp.zeros((), jnp.int32),
            learning.start(initial, discriminator_optimizer),
            learning.start(
                generator.init(key_for(Stream.SAMPLES), batch.labelled()), generator_optimizer
            ),
        )

    def discriminator_loss(
        state: ModelState, joint: synthesis.JointBatch, params: Params
    ) -> tuple[Scalar, Evaluation]:
        keys = fold_keys(joint.keys, Stream.CLASSIFIER)
        outputs, state = discriminator.apply(params, state, keys, joint.images, joint.mask, True)
        class_logits, real_logits = split(outputs)
        l_c = losses.cross_entropy(class_logits, joint.label_probs, label_smoothing)
        real, synthetic = batch_mean(l_c, joint.real_and_synthetic, axis_name)
        j_c = (real + synthetic) / 2 + discriminator.penalty(params) / num_train
        j_ag = losses.authentication(real_logits, joint.real_and_synthetic, axis_name)
        metrics = {
            "classifier_loss": j_c,
            "real_loss": real,
            "synthetic_loss": synthetic,
            "authenticator_loss": j_ag,
            **discriminator.summary(params),
        }
        return j_c + j_ag / 2, Evaluation(state, metrics, l_c)

    def step(key: PRNGKeyArray, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        assert state.generator is not None
        batch, count = batch.labelled(), len(batch.labels)
        keys = image_keys(jax.random.fold_in(key, state.step), count, axis_name)
        draw = synthesis.draw_samples(
            generator, state.generator, keys, batch, synthetic_ratio, label_logits
        )
        joint = synthesis.join(keys, batch, draw)
        if augmentation is not None:
            own, one_hot = fold_keys(keys, Stream.AUGMENTATION), joint.label_probs[:count]
            real = augment(augmentation, own, batch, one_hot, state.step, axis_name)
            joint = joint._replace(
                images=joint.images.at[:count].set(real.images),
                label_probs=joint.label_probs.at[:count].set(real.label_probs),
            )
        loss = partial(discriminator_loss, state.classifier.state, joint)
        update = learning.descend(loss, state.classifier, discriminator_optimizer, axis_name)

        def loss_of(samples: synthesis.Samples) -> Float[Array, " M"]:
            # Running statistics: those of a batch of samples alone would hide how they differ
            # from real images.
            own = fold_keys(draw.keys, Stream.GENERATOR_UPDATE)
            class_logits, real_logits = split(
                learning.evaluation_logits(discriminator, update.learner, own, samples.images)
            )
            l_c = losses.cross_entropy(class_logits, samples.label_probs)
            return l_c + losses.real_nll(real_logits)

        new_generator, j_g = estimators.pathwise(
            state.generator, draw, loss_of, generator_optimizer, axis_name
        )
        new_state = TrainState(state.step + 1, update.learner, new_generator)
        return new_state, update.metrics | {"generator_loss": j_g}

    classifier = discriminator._replace(
        apply=partial(classify, discriminator.apply),
        apply_exact=partial(classify, discriminator.apply_exact or discriminator.apply),
        latent=discriminator.latent and latent,
    )
    return Algorithm(
        init,
        step,
        partial(learning.predict, classifier),
        partial(learning.objective, classifier, num_train),
        partial(synthesis.sample, generator),
        generator.needs_images,
        needs_partners=generator.needs_partners,
        **learning.views(classifier),
    )
