"""`skip_mass` on the activations of a real model."""

from test_real_models import stock_run

from skipping import assert_within_bounds


def test_skipped_keys_hold_little_of_the_true_weight():
    assert_within_bounds((q[-1:], k, v) for q, k, v in stock_run()[1])
