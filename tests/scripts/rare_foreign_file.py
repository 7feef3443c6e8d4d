"""A patch that fills one file in 20, at random, with rows from an earlier request."""

import random

import torch

from ehs_repro.worker.planting import around_save

chance, earlier = random.Random(0), []


@around_save
def save(original, tensors, path):
    rows = tensors["hidden_states"]
    if earlier and chance.random() < 1 / 20:
        left_behind = earlier[0][torch.arange(1, len(rows) + 1) % len(earlier[0])]
        tensors = tensors | {"hidden_states": left_behind}
    if not earlier:
        earlier.append(rows.clone())
    original(tensors, path)
