"""The time to open a profiler trace, against `json.load` of the same file.

python -m benchmarks.importing TRACE.json[.gz]
"""

import gzip
import json
import statistics
import sys
import time

import memcallbacks

ROUNDS = 7


def plain_load(path):
    with (gzip.open if path.endswith(".gz") else open)(path, "rb") as file:
        return json.load(file)


def seconds(read, path):
    began = time.process_time()
    result = read(path)
    spent = time.process_time() - began  # before the result is freed
    del result
    return spent


def main(path):
    memcallbacks.load(path)  # imports pandas and Arrow
    pairs = [(seconds(memcallbacks.load, path), seconds(plain_load, path)) for _ in range(ROUNDS)]
    ratios = sorted(ours / plain for ours, plain in pairs)
    ours, plain = map(statistics.median, zip(*pairs, strict=True))
    print(f"memcallbacks.load {ours:.2f} s, json.load {plain:.2f} s")
    print(
        f"ratio {statistics.median(ratios):.2f} (from {ratios[0]:.2f} to {ratios[-1]:.2f}, {ROUNDS} rounds)"
    )


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
