"""A training loop that knows nothing of memcallbacks.

memcallbacks run examples/unedited/plain_loop.py
"""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
images = torch.randn(1280, 1, 16, 16)
labels = (images.mean((1, 2, 3)) > 0).long()
training = DataLoader(TensorDataset(images[:1024], labels[:1024]), batch_size=64, shuffle=True)
validation = DataLoader(TensorDataset(images[1024:], labels[1024:]), batch_size=128)

model = nn.Sequential(
    nn.Conv2d(1, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Flatten(), nn.Linear(32 * 14 * 14, 2)
)
optimizer = torch.optim.AdamW(model.parameters())

for epoch in range(3):
    model.train()
    for batch, targets in training:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(batch), targets).backward()
        optimizer.step()
    model.eval()
    with torch.no_grad():
        right = sum((model(batch).argmax(1) == targets).sum().item() for batch, targets in validation)
    print(f"Epoch {epoch}: {right} of {len(validation.dataset)} right")
