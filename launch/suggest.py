"""Choose the images to label next.

    python -m launch.suggest --data=SOURCE --count=N --output=FILE.csv [--config.FIELD=VALUE ...]
    python -m launch.suggest --data=SOURCE --count=N --output=FILE.csv --workdir=DIR

SOURCE holds the images to choose from. The first form needs no trained model: it uses
pretrained_tick's backbone, and any labels that SOURCE has. The second uses a run's model.

The file has one column, id, with the most useful image first. With few labels, the choice covers
the whole source. With more, it favours the images that the model is unsure of.
"""

from collections.abc import Sequence

import numpy as np
from absl import flags
from tqdm import tqdm

from bda_jax.metrics import copies
from launch.configs import choice
from launch.configs.choice import Choice
from launch.data import arrays, labels, sources, whole_sets
from launch.data.arrays import Columns
from launch.data.table_writing import write_table
from launch.inference import pool, suggestions
from launch.inference.trained import Trained
from launch.runs import kinds, run
from launch.runtime import command
from launch.runtime.console import UserError, notice
from launch.workdir import folder
from launch.workdir.outputs import Output


def _without_model(source: str, chosen: Choice, count: int, uses_labels: bool) -> list[str]:
    images = sources.read_unlabelled(source, columns=Columns(chosen.config.file_column))
    pools, names = [pool.Pool(images, chosen)], [""] * len(images)
    if given := uses_labels and pool.existing_labels(source, chosen):
        for raw in given.splits.values():
            pools.append(pool.Pool(raw.images, chosen, pools[0].record.data))
            classes = labels.find_classes(raw, given.class_names)
            names += [classes.names[k] for k in classes.of_image]
    with tqdm(total=len(names), desc="Tokens", unit="image", delay=2, disable=None) as bar:
        for each in pools:
            each.encode(bar.update)
    if faults := pools[0].faults:
        notice("\n".join([f"Passing over {len(faults):,} files:", *faults.values()]))
    vectors = np.concatenate([each.vectors for each in pools])
    # A labelled image is also among the source's own, where its vector finds it.
    near = np.append(pools[0].groups, np.arange(len(images), len(names)))
    hashes = np.array([hash(vector.tobytes()) for vector in vectors])
    groups = copies.joined(near, hashes)
    known, numbers = np.unique(names, return_inverse=True)
    is_done = np.isin(hashes, hashes[numbers > 0])
    is_done[[*faults]] = True
    features, log_probs = suggestions.standardised(vectors, pools[0].embedding_size), None
    if given:
        scores = suggestions.zero_shot(vectors, chosen.config.class_directions((*known[1:],)))
        log_probs = suggestions.guessed(features, numbers - 1, len(known) - 1, scores)
    rows, ids = (
        suggestions.chosen(log_probs, features, groups, is_done, count),
        arrays.ids_of(images),
    )
    return [ids[row] for row in suggestions.checked(rows, count)]


def _by_model(source: str, trained: Trained, count: int) -> list[str]:
    images = trained.list_source(source)
    pixels = whole_sets.prepared(images, trained.record.data.form, source)
    ids = arrays.ids_of(images)
    return [ids[row] for row in trained.suggest(pixels, count)]


def main(arguments: Sequence[str]) -> None:
    values = flags.FlagValues()
    workdir, output = folder.define_flags(values, False), Output(values, "A .csv file.", ".csv")
    source = flags.DEFINE_string("data", None, "The images to choose from.", values, required=True)
    count = flags.DEFINE_integer("count", 20, "How many to choose.", flag_values=values)
    existing = flags.DEFINE_bool("existing_labels", True, pool.EXISTING_LABELS_HELP, values)
    choice.define_flags(choice.choose("pretrained_tick").config, values)
    command.parse(values, arguments, __doc__)
    suggestions.require_count(count.value)
    has_model, overrides = bool(values.workdir), choice.overrides(values)
    output.require_free(workdir() if has_model else None, source.value)

    if not has_model:
        chosen = run.choose("pretrained_tick", overrides)
        ids = _without_model(source.value, chosen, count.value, existing.value)
    elif overrides or existing.present:
        raise UserError("A workdir has its own settings and labels. Leave out those, or --workdir.")
    else:
        ids = _by_model(source.value, kinds.load(workdir()), count.value)
    with output.opened() as file:
        write_table(file, {"id": ids})
    notice(f"Wrote the ids of {len(ids):,} images to {output.path}, the most useful first.")


if __name__ == "__main__":
    command.run(main, every_device=True)
