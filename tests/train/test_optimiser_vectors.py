"""ScaledAdam, Eden and averaging against icefall's results."""

import pytest
import torch

import golden
from golden import OPTIMISER, error
from ziphubert.errors import UserError
from ziphubert.train.averaging import RunningAverage, interval_average, plain_mean
from ziphubert.train.config import Eden
from ziphubert.train.scaled_adam import ScaledAdam

pytestmark = pytest.mark.gpu

ABOUT = golden.facts("scaled_adam")


def new_optimiser(given):
    names = ABOUT["parameters"]
    return ScaledAdam((name, torch.nn.Parameter(given[f"init.{name}"].clone())) for name in names)


def set_gradients(optimiser, given, update, scale=1.0):
    for name, parameter in optimiser.parameters.items():
        if name not in ABOUT["parameters_without_gradient"]:
            parameter.grad.copy_(given[f"grads.{name}"][update] * scale)


@pytest.mark.parametrize("disturbed", [False, True])
def test_240_updates(disturbed):
    """Disturbed: scaled gradients, a skipped update before each real one, and reloaded state."""
    given, eden = golden.tensors("scaled_adam"), Eden(**ABOUT["eden"])
    optimiser, scale = new_optimiser(given), 64.0 if disturbed else 1.0
    thresholds = {entry["t"]: entry["threshold"] for entry in ABOUT["thresholds"]}
    for t in range(ABOUT["steps"]):
        lr = eden.rate(t + 1, t // ABOUT["steps_per_epoch"])
        assert lr == pytest.approx(float(given["lr"][t]), rel=1e-6)
        if disturbed:
            before = optimiser.weights.clone()
            set_gradients(optimiser, given, t, [torch.nan, torch.inf, 1.0][t % 3])
            assert not optimiser.step(lr, allowed=t % 3 != 2)[0]
            assert torch.equal(optimiser.weights, before)
            old, optimiser = optimiser, new_optimiser(given)
            optimiser.weights.copy_(before)
            optimiser.load_state_dict(old.state_dict())
        set_gradients(optimiser, given, t, scale)
        applied, _, clip = optimiser.step(lr, scale)
        assert applied
        assert error(clip, given["clip_factor"][t]) < OPTIMISER
        if t in thresholds:
            assert error(optimiser.threshold, thresholds[t]) < OPTIMISER
        if t + 1 in ABOUT["snapshots"]:
            for name, parameter in optimiser.parameters.items():
                assert error(parameter, given[f"after{t + 1}.{name}"]) < OPTIMISER, (t, name)

    state = optimiser.state_dict()
    for key in (key for key in given if key.startswith("state.")):
        _, kind, *name = key.split(".")
        assert error(state[kind][name[0]] if name else state[kind], given[key]) < OPTIMISER, key


def test_eden_of_the_base_run():
    for point in golden.facts("schedules")["eden"]["points"]:
        assert Eden().rate(point["step"], point["completed_epochs"]) == pytest.approx(point["lr"])


def test_eden_can_count_hours_in_place_of_epochs():
    assert Eden(lr_hours=100).rate(9000, 7, hours=200) == Eden(lr_epochs=1).rate(9000, 2)


def test_averages():
    about, given = golden.facts("averaging"), golden.tensors("averaging")
    names, period = about["parameters"], about["average_period"]

    def check(got, prefix):
        for name in names:
            assert got[name].dtype == torch.float64
            assert error(got[name], given[f"{prefix}.{name}"]) < OPTIMISER

    average = RunningAverage({name: given[f"init.{name}"] for name in names}, period)
    saved, models = {}, []
    for step in range(1, about["steps"] + 1):
        weights = {name: given[f"params.{name}"][step - 1] for name in names}
        average.update(weights, step)
        if step % period == 0:
            check(average.state_dict(), f"avg_after{step}")
        if step in about["checkpoints_at"]:
            saved[step] = {name: mean.clone() for name, mean in average.state_dict().items()}
            models.append(weights)
    for a, b in about["intervals"]:
        check(interval_average(saved[a], a, saved[b], b, period), f"interval{a}_{b}")
    check(plain_mean(models), "plain_mean")
    with pytest.raises(UserError, match="no snapshot lies between steps 11 and 13"):
        interval_average(saved[13], 11, saved[13], 13, period)
