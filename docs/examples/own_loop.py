"""Time three runs of a plain Python loop, which needs no framework: python own_loop.py [LOGDIR]"""

import math
import random
import sys

from mlperf_train.api import RunLog

LOGDIR = sys.argv[1] if len(sys.argv) > 1 else "logs/mine"
FEATURES, BATCH, LR = 100, 64, 0.1


def examples(count, source):
    """An example is positive if its features add up to more than zero."""
    rows = ([source.gauss(0, 1) for _ in range(FEATURES)] for _ in range(count))
    return [(row, sum(row) > 0) for row in rows]


def predict(weights, row):
    return 1 / (1 + math.exp(-sum(weight * feature for weight, feature in zip(weights, row, strict=True))))


def train(weights, source):
    """Take steps of logistic regression, and yield the samples so far after every fifth."""
    for step in range(1, 201):
        errors = [(row, predict(weights, row) - label) for row, label in examples(BATCH, source)]
        for at in range(FEATURES):
            weights[at] -= LR * sum(row[at] * error for row, error in errors) / BATCH
        if step % 5 == 0:
            yield step * BATCH


def accuracy(weights):
    held_out = examples(300, random.Random("held out"))
    return sum((predict(weights, row) > 0.5) == label for row, label in held_out) / len(held_out)


for seed in range(3):
    with RunLog(
        LOGDIR,
        name="my_model",
        metric="accuracy",
        target=0.9,
        higher_is_better=True,
        runs=3,
        global_batch_size=BATCH,
        hyperparameters={"lr": LR, "seed": seed},
    ) as log:
        model = [0.0] * FEATURES  # This is not timed.
        log.start()
        for samples in train(model, random.Random(seed)):
            if log.evaluated(accuracy(model), samples=samples):
                break
    print(log.path, "reached the target" if log.reached else "was aborted")
