"""Train each model from five initialisations, and compare with the verdicts of `models.check`.

    python benchmarks/models_training.py [--quick] [--calibration] [--cache FILE]

A full run takes about 10 CPU-minutes, spread over the cores. `--quick` uses one seed.
`--calibration` runs the separate models on which the thresholds were fixed. `--cache` keeps the
baselines' accuracies, which do not depend on nnft, in a JSON file.
"""

import argparse
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import models_zoo as zoo
import numpy as np
import torch

from nnft import models

BASELINES = ("default", "Xavier", "Kaiming", "LSUV")
GAINS = ("gain 0.8", "gain 1.2", "gain 1.7", "gain 2.2")


def one_run(job: tuple[bool, str, str, int, float | None]) -> tuple[float, bool, str]:
    """The accuracy, whether the check expects the model to train, and the repair."""
    calibration, name, initialisation, seed, known = job
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # vanishing gradients are slow otherwise
    entry, x = (zoo.CALIBRATION if calibration else zoo.BENCHMARK)[name], zoo.digits()[0]
    model, method = zoo.initialised(entry, initialisation, seed), ""
    if initialisation == "nnft":
        repair = models.tune(model, x[:128], seed=seed)
        model, method = repair.model, repair.method or "none"
    outlook = models.check(model, x[128:256], seed=seed).outlook[entry.optimizer]
    expected = outlook != "fails"
    return zoo.accuracy(model, entry, seed) if known is None else known, expected, method


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--calibration", action="store_true")
    parser.add_argument("--cache", type=Path)
    options = parser.parse_args()
    names = zoo.CALIBRATION if options.calibration else zoo.BENCHMARK
    columns = (*BASELINES, *(GAINS if options.calibration else ()), "nnft")
    seeds = range(1 if options.quick or options.calibration else 3)
    cache = (
        json.loads(options.cache.read_text()) if options.cache and options.cache.exists() else {}
    )
    keys = [(name, column, seed) for name in names for column in columns for seed in seeds]
    jobs = [(options.calibration, *key, cache.get("|".join(map(str, key)))) for key in keys]
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        runs = dict(zip(keys, pool.map(one_run, jobs), strict=True))
    if options.cache:
        cache |= {"|".join(map(str, key)): run[0] for key, run in runs.items() if key[1] != "nnft"}
        options.cache.write_text(json.dumps(cache))

    print("Mean test accuracy in %. A star marks a pair whose verdict was wrong.\n")
    print(f"| model | {' | '.join(columns)} | repair | against the best |")
    print("|---" * (len(columns) + 3) + "|")
    pairs = []
    for name in names:
        means, cells = [], []
        for column in columns:
            accuracies, expected, methods = zip(
                *(runs[name, column, s] for s in seeds), strict=True
            )
            means.append(np.mean(accuracies))
            pairs.append((means[-1] > 50, np.mean(expected) > 0.5))
            cells.append(f"{means[-1]:.1f}" + "*" * int(pairs[-1][0] != pairs[-1][1]))
        repairs, margin = ", ".join(dict.fromkeys(methods)), means[-1] - max(means[:-1])
        print(f"| {name} | {' | '.join(cells)} | {repairs} | {margin:+.1f} |")
    trains, expected = np.transpose(pairs)
    right = np.count_nonzero(trains == expected)
    print(f"\nThe verdict is right for {right} of {len(pairs)} pairs ({right / len(pairs):.0%}).")
    print(f"{trains.sum()} pairs train (above 50%), and {(~trains).sum()} do not.")
    single = np.mean([(accuracy > 50) == verdict for accuracy, verdict, _ in runs.values()])
    print(f"It is right for {single:.0%} of the {len(runs)} single runs.")


if __name__ == "__main__":
    main()
