"""Start a job that begins to leak halfway, and follow it with `memcallbacks watch`.

In real use you start the job as ever, and type the command in a second terminal.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path


def train(folder):
    import torch
    from torch import nn

    from memcallbacks import MemoryTracker

    torch.set_num_threads(1)
    model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 1024))
    optimizer = torch.optim.AdamW(model.parameters())
    samples = []
    with MemoryTracker(model, optimizer, dirpath=folder) as tracker:
        for step in range(200):
            with tracker.step():
                outputs = model(torch.randn(4096 if step == 60 else 64, 64))  # one batch is far too large
                outputs.square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
                if step >= 100:
                    samples.append(outputs.detach())  # nothing ever clears this
            time.sleep(0.02)  # so that there is time to watch


def main():
    with tempfile.TemporaryDirectory() as top, Path(top, "train.log").open("w") as log:
        folder = Path(top, "memory")
        with subprocess.Popen([sys.executable, __file__, folder], stdout=log, stderr=log):
            command = ["memcallbacks", "watch", folder, "--interval", "0.5"]
            subprocess.run([sys.executable, "-m", *command], check=True)


if __name__ == "__main__":
    train(sys.argv[1]) if sys.argv[1:] else main()
