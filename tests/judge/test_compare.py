"""The comparison of arrays, given their bounds."""

import numpy as np
import pytest

from nnrepro.judge.compare import Expectation, compare


def kind(actual, expected, dtype=np.float32):
    found = compare([np.array(actual, dtype)], [Expectation.near(np.array(expected, dtype), 1e-5, 0)], ["y"])
    return found.difference and found.difference.kind


@pytest.mark.parametrize(
    ("actual", "expected", "found"),
    [
        ([1.000001], [1], None),
        ([1.001], [1], "values"),
        ([np.nan, np.inf], [np.nan, np.inf], None),
        ([np.nan], [1], "non-finite"),
        ([1], [np.nan], "non-finite"),
        ([-np.inf], [np.inf], "non-finite"),
        ([3e38], [-3e38], "values"),
        ([[1]], [1], "shape"),
        ([], [], None),
        (1, 2, "values"),
        ([-1e38, -1e38, 1.5], [-1e38, -1e38, 1], "values"),
    ],
)
def test_floats(actual, expected, found):
    assert kind(actual, expected) == found


def test_large_integers_are_compared_exactly():
    assert kind([2**60], [2**60 + 1], np.int64) == "values"
    assert kind([[1, 2], [3, 4]], [[1, 2], [3, 5]], np.int64) == "values"


def test_dtype_and_count_of_outputs():
    one = np.ones(1, np.float32)
    expected = [Expectation.near(one, 0, 0)]
    assert compare([one.astype(np.float64)], expected, ["y"]).difference.kind == "dtype"
    assert compare([one, one], expected, ["y"]).difference.kind == "structure"


def test_a_small_error_in_every_element_is_wrong_although_no_element_is():
    wanted = [Expectation(np.ones(1000), "float64", np.full(1000, 0.01), is_smooth=True)]
    assert compare([np.full(1000, 1.003)], wanted, ["y"]).difference is None
    assert "on average" in compare([np.full(1000, 1.008)], wanted, ["y"]).message
    assert compare([np.r_[1.008, np.ones(999)]], wanted, ["y"]).difference is None


@pytest.mark.parametrize("seed", range(20))
def test_an_error_of_the_stated_resolution_is_caught(seed):
    rng = np.random.default_rng(seed)
    size = int(rng.choice([1, 5, 1000]))
    truth = np.exp(rng.normal(0, rng.uniform(0, 3), size)) * (rng.random(size) < 0.7)
    truth[0] = 1
    bound = 1e-3 * truth + rng.uniform(0, 1e-3)
    wanted = [Expectation(truth, "float64", bound, is_smooth=True)]
    honest = truth + rng.uniform(-0.1, 0.1, size) * bound
    resolution = compare([honest], wanted, ["y"]).resolution
    assert 0 < resolution < 0.1
    for factor in (1 + resolution, 1 - resolution):
        assert compare([honest * factor], wanted, ["y"]).difference
