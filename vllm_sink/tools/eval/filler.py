"""Bland sentences to put between a fact and its question."""

import random

WHO = ("The farmer", "A traveller", "The baker", "An old sailor", "The teacher", "A young painter")
DID = ("walked along", "looked at", "waited near", "talked about", "rested beside", "came back from")
WHERE = ("the river", "the hill", "the market", "a small bridge", "the forest", "an empty field")
WHEN = ("in the morning", "after the rain", "at noon", "before dark", "all day", "on Sunday")


def sentence(generator: random.Random) -> str:
    return " ".join(map(generator.choice, (WHO, DID, WHERE, WHEN))) + "."
