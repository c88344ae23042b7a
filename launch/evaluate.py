"""Score a run's newest checkpoint, and print the object of result.json.

python -m launch.evaluate --workdir=DIR [--data=SOURCE] [--split=val]
"""

import json
from collections.abc import Sequence

import numpy as np
from absl import flags

from launch.data import further, splits
from launch.inference import anomalies, results
from launch.inference.predictor import Predictor
from launch.runtime import command
from launch.runtime.console import UserError, notice
from launch.workdir import folder


def main(arguments: Sequence[str]) -> None:
    values = flags.FlagValues()
    workdir = folder.define_flags(values)
    other = flags.DEFINE_string("data", None, "Labelled data; by default the run's own.", values)
    split = flags.DEFINE_enum("split", "test", ["test", "val", "train"], "What to score.", values)
    command.parse(values, arguments, __doc__)

    predictor, train = Predictor.load(workdir()), None
    if predictor.finds_anomalies:
        if split.value != "test" or other.value:
            raise UserError(
                "A model of anomalies scores its own test images. Add others to its data and train "
                "again, or give them to launch.predict."
            )
        data = predictor.own_data()
        result = anomalies.result(predictor, data, anomalies.scored(predictor, data))
        print(json.dumps(result, indent=2))
        return notice(results.summary(result))
    record, finished = predictor.record, workdir().result(predictor.step)
    validated = {name: finished.get(name) for name in ("val_error", "val_nlpd")}
    if other.value is None:
        own = predictor.own_data(remedy=" --data= scores other data.")
        examples, train = getattr(own, split.value), own.train
        is_seen = own.is_seen(examples)
        validated = validated if finished else results.validated(predictor, own)
    else:
        columns = splits.columns_of(record.choice.config)
        examples = further.labelled(other.value, split.value, record.data, columns)
        is_seen = predictor.has_seen(examples)
    if other.value is None and split.value == "test":
        scored = results.held_out(predictor, own)
    elif split.value == "train" or is_seen.all():
        if is_seen.any():
            notice("The model has trained on these images, so the scores flatter it.")
        scored = results.scored(predictor, examples, np.zeros_like(is_seen))
    else:
        scored = results.scored(predictor, examples, is_seen)
    if len(scored.examples) == 0:
        raise UserError(f"The run has no {split.value} images.")
    print(json.dumps(result := results.result(predictor, scored, validated, train), indent=2))
    notice(results.summary(result))


if __name__ == "__main__":
    command.run(main)
