"""Makes the questions of `recall.yaml`: a list is read out twice, and the model must go on."""

import random
from typing import Any

QUESTIONS = 300
COLOURS = ("red", "green", "blue", "black", "white", "brown", "yellow", "pink", "grey", "purple")
THINGS = ("hat", "car", "door", "cup", "boat", "shirt", "box", "chair", "pen", "bag", "bird", "key")


def questions(**_: object) -> dict[str, Any]:
    """Returns the same questions every time, as both servers must be asked the same ones."""
    import datasets

    luck, rows = random.Random(0), []
    for _number in range(QUESTIONS):
        pairs = list(zip(luck.sample(COLOURS, 3), luck.sample(THINGS, 3), strict=True))
        colour, thing = luck.choice(pairs)
        listed = ", ".join(" ".join(pair) for pair in pairs)
        rows.append({"prompt": f"I saw: {listed}. I saw: {colour}", "answer": thing})
    return {"test": datasets.Dataset.from_list(rows)}
