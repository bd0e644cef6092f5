"""Norms that a float16 model decomposes into arithmetic accept inputs whose squares float16 cannot hold."""

import numpy as np
import onnx.parser
import pytest

import vkinfer
from tests.support.graphs import normal
from tests.support.models import make_model
from vkinfer.onnx.reference import run_reference

CENTRED = "m=ReduceMean<axes=AXES>(x) d=Sub(x,m) "
ROOT = " v=ReduceMean<axes=AXES>(s) p=Add(v,epsilon) r=Sqrt(p) "
SPELLINGS = {
    "power": CENTRED + "s=Pow(d,two)" + ROOT + "y=Div(d,r)",
    "float32 exponent": CENTRED + "s=Pow(d,wide_two)" + ROOT + "y=Div(d,r)",
    "reciprocal": CENTRED + "s=Mul(d,d)" + ROOT + "i=Reciprocal(r) y=Mul(d,i)",
    "centred twice": CENTRED + "s=Mul(d,d)" + ROOT + "e=Sub(x,m) y=Div(e,r)",
    "moments": CENTRED
    + "s=Mul(x,x) a=ReduceMean<axes=AXES>(s) b=Mul(m,m) v=Sub(a,b) p=Add(v,epsilon) r=Sqrt(p) y=Div(d,r)",
    "rms": "s=Pow(x,two)" + ROOT + "y=Div(x,r)",
    "rms by a power": "s=Mul(x,x) v=ReduceMean<axes=AXES>(s) p=Add(epsilon,v) i=Pow(p,less_half) y=Mul(i,x)",
}
CONSTANTS = {
    "two": np.float16(2),
    "wide_two": np.float32(2),
    "epsilon": np.float16(1e-7),
    "less_half": np.float16(-0.5),
}


def on_device(model, feeds, **options):
    with vkinfer.InferenceSession(model, **options) as session:
        return session.run(None, feeds)


@pytest.mark.parametrize(
    "run",
    [
        run_reference,
        pytest.param(on_device, marks=pytest.mark.device),
        pytest.param(lambda *given: on_device(*given, fuse=False), marks=pytest.mark.device, id="unfused"),
    ],
)
@pytest.mark.parametrize("axes", [[-1], [1, 2]])
@pytest.mark.parametrize("name", SPELLINGS)
def test_large_and_small_inputs_are_normalised(run, name, axes):
    x = (normal(3, 4, 64) * np.float32([3000, 1, 2e-4])[:, None, None]).astype(np.float16)
    nodes = onnx.parser.parse_graph("g () => () {%s}" % SPELLINGS[name].replace("AXES", str(axes))).node  # noqa: UP031
    (y,) = run(make_model(nodes, {"x": x}, constants=CONSTANTS, opset=14), {"x": x})
    exact = x.astype(np.float64)
    if not name.startswith("rms"):
        exact -= exact.mean(tuple(axes), keepdims=True)
    exact /= np.sqrt((exact**2).mean(tuple(axes), keepdims=True) + float(CONSTANTS["epsilon"]))
    np.testing.assert_allclose(y, exact, rtol=2e-3, atol=2e-3)
