"""The same training on the real card of this machine, and on a simulated one with its properties."""

import pytest
import torch

from memcallbacks import simulation
from tests.simulation.children import printed, simulated
from tests.support import MIB

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.hardware,
    pytest.mark.skipif(bool(problem := simulation.missing()), reason=f"{problem}"),
]

SCRIPT = """
    import json, sys, torch
    from torch import nn

    def transformer():
        layers = (nn.TransformerEncoderLayer(768, 12, 3072, 0.0, batch_first=True) for _ in range(6))
        return nn.Sequential(*layers), torch.ones(16, 512, 768)

    def convolutional():
        def block(inputs, outputs):
            return nn.Sequential(nn.Conv2d(inputs, outputs, 3, 2, 1), nn.BatchNorm2d(outputs), nn.ReLU())

        blocks = map(block, [3, 64, 128, 256], [64, 128, 256, 512])
        return nn.Sequential(*blocks), torch.ones(64, 3, 224, 224)

    def counter(name):
        return torch.cuda.memory_stats()[name]

    with torch.device("cuda"):
        model, batch = globals()[sys.argv[1]]()
    optimizer, figures = torch.optim.AdamW(model.parameters()), {}
    for _ in range(3):
        torch.cuda.reset_peak_memory_stats()
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            loss = model(batch).float().square().mean()
        figures["after forward"] = counter("requested_bytes.all.current")
        loss.backward()
        optimizer.step()
        figures["after the step"] = counter("requested_bytes.all.current")
    figures["peak"] = counter("requested_bytes.all.peak")
    figures["reserved"] = counter("reserved_bytes.all.peak")
    print(json.dumps(figures))
"""


@pytest.mark.parametrize("model", ["transformer", "convolutional"])
def test_the_simulation_holds_what_the_card_holds(model, capsys):
    found = torch.cuda.get_device_properties(0)
    card = simulation.Card(
        found.name[:40],
        found.total_memory / 2**30,
        0,
        (found.major, found.minor),
        found.multi_processor_count,
    )
    real, ours = printed(SCRIPT, model), simulated(SCRIPT, model, card=card)
    with capsys.disabled():
        for name in real:
            print(f"\n{model}, {name}: {real[name] / MIB:.2f} MiB, simulated {ours[name] / MIB:.2f}", end="")
    for level in ("after forward", "after the step"):
        assert ours[level] == real[level]
    assert ours["peak"] <= real["peak"]  # cuDNN's workspace is missing
    if model == "transformer":
        assert ours["peak"] >= 0.99 * real["peak"]
