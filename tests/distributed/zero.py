"""The model that DeepSpeed trains. Its sizes count elements."""

from torch import nn

RANKS, LAYERS, WIDTH = 4, 4, 256
WEIGHTS = LAYERS * WIDTH * WIDTH
BUCKET = 3 * WIDTH * WIDTH // 2


def layers():
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))
