"""An evaluator for F. Each call is noted in evaluated.txt, and $FAULTS can strike at "eval-STEP"."""

import os
import random

from faults import happen


def evaluate(snapshot):
    with open("evaluated.txt", "a") as file:
        file.write(f"{os.getpid()} {snapshot.run_seed} {snapshot.step}\n")
    happen(f"eval-{snapshot.step}")
    weight = snapshot.weights["0.weight"].sum()
    return [
        {"score": weight + episode, "weight": weight, "noise": random.random(), "lr": snapshot.config.lr}
        for episode in range(snapshot.episodes)
    ]
