import csv
import json

import torch

from tests.train.support import cli, flags
from tvlt_fast.ranks import Ranks
from tvlt_fast.recipes.recipe import Recipe
from tvlt_fast.training.synthetic import labelled_rows

CPU = torch.device("cpu")


def train(recipe, data, run, **fields):
    cli("train", recipe, *flags(data=data, out=run, **{"workers": 0, "device": "cpu", "save_every": 1000} | fields))
    return run


def as_json(*arguments, status=0):
    return json.loads(cli(*arguments, "--json", "--workers", 0, "--device", "cpu", status=status).stdout)


def task_of(recipe, rows=None, **fields):
    return Recipe.load(recipe, **fields).build_task(labelled_rows(6) if rows is None else rows)


def clips_of(recipe, **fields):
    return Recipe.load(recipe, **fields).clips


def rows_of(manifest):
    """With absolute paths, so that they can be written anywhere."""
    with manifest.open() as file:
        return [row | {"video": str(manifest.parent / row["video"])} for row in csv.DictReader(file)]


def write_manifest(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(name for row in rows for name in row)))
        writer.writeheader()
        writer.writerows(rows)
    return path


class GivenRows:
    """Stands in for the trainer's rows, with logits or batches that the test has made."""

    ranks, micro_batch = Ranks(CPU), 3

    def __init__(self, items):
        self.items = items

    def clips(self):
        return iter(self.items)

    def averaged(self, _function):
        return iter(self.items)
