"""Reads from a level, step by step, when a walk may find something."""

from collections import Counter

_MISSES, _STEPS_PER_MISS = 3, 2000


class NewHighs:
    """The new highs of a level in each stage. Many make a climb, and a sudden one makes a stair."""

    def __init__(self, least: int, least_stair: int) -> None:
        self.highs: dict[str, int] = {}
        self.climbs = False  # it has had enough of them, and asks for twice as many the next time
        self.stair = 0  # its height
        self._least, self._least_stair = least, least_stair
        self._count, self._enough = 0, 4
        self._gains: Counter[str] = Counter()
        self._misses: Counter[bool] = Counter()

    def follow(self, stage: str, level: int | None) -> None:
        self.climbs, self.stair = False, 0
        if level is None:
            return
        gain = level - self.highs.setdefault(stage, level)
        if gain < self._least:
            self._gains[stage] = 0
            return
        if gain >= max(self._least_stair, 4 * self._gains[stage]):
            self.stair = gain
        self.highs[stage], self._gains[stage] = level, gain
        self._count += 1
        if self._count >= self._enough:
            self.climbs, self._count, self._enough = True, 0, min(2 * self._enough, 1024)

    def take_off(self, size: int) -> None:
        """So much of the stair is explained."""
        if self.stair - size < max(self._least_stair, self.stair // 8):
            self.stair = 0

    def tries_stair(self, opens_epoch: bool, steps: int) -> bool:
        """Whether to look for its cause. Random batches make stairs too, so few looks may be in vain."""
        if not self.stair or self._misses[opens_epoch] >= _MISSES + steps // _STEPS_PER_MISS:
            return False
        self._misses[opens_epoch] += 1
        return True

    def found_cause(self) -> None:
        self._misses.clear()
