import math

from examples import own_models


def test_own_models_learn_together():
    outcome = own_models.main()
    assert outcome["error"] < 0.02
    assert outcome["noise"] > 1.5 * math.exp(-3)
