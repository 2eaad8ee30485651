"""A name that both the program and evbus log gets one alert."""

import pytest
import torch

import evbus


def alerts(directory):
    return [
        (alert.kind, alert.text.partition(", which")[0]) for alert in evbus.read(directory).alerts
    ]


@pytest.mark.parametrize(
    "name",
    ["time/train/step", "span/train/forward", "rate/train/tokens", "rate/train/mfu", "time/eta"],
)
def test_a_measured_name(clock, make_run, tmp_path, name):
    with make_run(total_steps=5, config={"peak_flops": 10}) as run:
        for _ in run.steps(range(5)):
            with run.span("forward"):
                clock.sleep(1)
            run.count({"tokens": 4, "flops": 2})
            run.log({f"/{name}": 7.0})
            run.flush()
    assert alerts(tmp_path) == [("mixed", f"the program logs {name}")]


def test_a_name_of_watch(run, tmp_path):
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    run.watch(model, optimizer, every=1)
    for _ in run.steps(range(2)):
        model(torch.ones(2)).backward()
        run.log({"grad_norm_total": torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)})
        optimizer.step()
    run.close()
    assert alerts(tmp_path) == [("mixed", "the program logs train/grad_norm_total")]


def test_such_a_name_is_free_where_evbus_has_no_value_for_it(run, tmp_path):
    for step in range(1, 6):
        run.log({"time/eta": 9.0 - step, "time/train/step": 1.0}, step)
    run.close()
    assert alerts(tmp_path) == []
    assert evbus.read(tmp_path)["time/eta"].values == [8, 7, 6, 5, 4]
