import ml_dtypes
import numpy as np
import pytest

from nnrepro.compare import compare
from nnrepro.masking import key_line, mask, same_words
from nnrepro.runners import wire
from nnrepro.settings import Settings


def kind(actual, expected, dtype=np.float32, probes=(), **options):
    probes = [[np.array(probe, dtype)] for probe in probes]
    found = compare([np.array(actual, dtype)], [np.array(expected, dtype)], ["y"], probes=probes, **options)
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
        ([-1e38, -1e38, 1.5], [-1e38, -1e38, 1], "values"),
    ],
)
def test_floats(actual, expected, found):
    assert kind(actual, expected) == found


def test_large_integers_are_compared_exactly():
    assert kind([2**60], [2**60 + 1], np.int64) == "values"


def test_the_floor_follows_the_coarsest_dtype_in_use():
    assert kind([1.001], [1], precision="float16") is None
    assert kind([1.000001], [1], np.float64) == "values"


def test_noise_near_zero_does_not_excuse_the_large_elements():
    expected, probes = [0.01, 0.01, 0.01, 60], [[0.05, 0.01, 0.01, 60.1]]
    assert kind([0.2, 0.01, 0.01, 60.5], expected, probes=probes) is None
    assert kind([0.01, 0.01, 0.01, 0], expected, probes=probes) == "values"


def test_a_quantised_tensor_has_one_step_for_all_its_elements():
    assert kind([0.4, 100], [0, 100], precision="quantised") is None
    assert kind([9, 100], [0, 100], precision="quantised") == "values"


def test_tolerance_follows_the_measured_noise():
    assert kind([1.05], [1], probes=[[1.02]]) is None
    assert kind([1.5], [1], probes=[[1.02]]) == "values"


def test_a_tie_is_excused_only_if_rounding_flips_it():
    assert kind([1, 5], [0, 5], np.int64, probes=[[1, 5]]) is None
    assert kind([1, 5], [0, 5], np.int64, probes=[[0, 5]]) == "values"


def test_given_tolerances_replace_the_measured_one():
    assert kind([1.5], [1], settings=Settings(atol=0.6)) is None
    assert kind([1.000001], [1], settings=Settings(rtol=0)) == "values"


def test_dtype_and_count_of_outputs():
    one = np.ones(1, np.float32)
    assert compare([one.astype(np.float64)], [one], ["y"]).difference.kind == "dtype"
    assert compare([one, one], [one], ["y"]).difference.kind == "structure"


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("KeyError: 3107", "KeyError: 12"),
        ("input 'same' is missing at /a/b.cc:12", "input '/enc/Cast_3' is missing at /c/d.cc:99"),
        ("shapes [1,2,3] and (4,) differ at 0x7ffe", "shapes [7] and () differ at 0x1"),
        ("node (y) of conv_block failed", "node (t0) of  failed"),
        ("name: __module.a/aten::_conv/Group fails", "name: aten::_conv/Group fails"),
        ("tensor logits has no layout", "tensor t4 has no layout"),
    ],
)
def test_masking_hides_the_model(first, second):
    names = {"same", "y", "conv_block", "logits"}
    assert same_words(mask(first, names), mask(second), names)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("layout was never assigned", "unsupported operator"),
        ("'Shape' has no dtype", "'Tuple' has no dtype"),
        ("", "x y"),
    ],
)
def test_masking_keeps_different_errors_apart(first, second):
    assert not same_words(mask(first), mask(second))


def test_key_line_passes_over_warnings_and_frames():
    log = 'Traceback:\n  File "error.py", line 1\nValueError: bad axis\nUserWarning: failed to cache\nbye'
    assert key_line(log) == "ValueError: bad axis"


def test_wire_keeps_every_kind_of_array(tmp_path):
    arrays = [
        np.float32(2),
        np.zeros((0, 3)),
        np.eye(3)[::-1].T,
        np.ones(2, ml_dtypes.bfloat16),
        np.array(["é"], object),
    ]
    wire.dump({"dtype": arrays}, str(tmp_path / "f"))
    for got, sent in zip(wire.load(str(tmp_path / "f"))["dtype"], arrays, strict=True):
        assert (got.dtype, got.shape, got.tolist()) == (sent.dtype, sent.shape, sent.tolist())
