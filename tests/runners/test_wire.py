import ml_dtypes
import numpy as np

from nnrepro.runners.worker import wire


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
