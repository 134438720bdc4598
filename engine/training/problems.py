"""Writes short word problems with their answers: the bundled arbitrators', and others held out."""

import argparse
import json
import random
from pathlib import Path

COUNTS, UNSEEN = (1000, 300), 200
KINDS, UNSEEN_KINDS = 24, 8  # The unseen kinds follow the others.
NAMES = ("Mia", "Tom", "Ann", "Raj", "Lee", "Sam", "Eva", "Omar")
THINGS = ("eggs", "coins", "nuts", "pens", "cards", "books", "shells", "apples")
HOLDERS = ("box", "bag", "jar", "crate")

Problem = tuple[str, int]


def one_of_each_kind(choose: random.Random) -> list[Problem]:
    name, things, holder = choose.choice(NAMES), choose.choice(THINGS), choose.choice(HOLDERS)
    holders = holder + ("es" if holder == "box" else "s")
    large, other, small = choose.randint(12, 60), choose.randint(12, 99), choose.randint(2, 9)
    return [
        (f"A {holder} holds {large} {things}. How many {things} are in {small} {holders}?", large * small),
        (f"{name} had {large + other} {things} and gave away {large}. How many are left?", other),
        (f"{name} buys {small} {holders} of {large} {things}. How many {things} is that?", large * small),
        (f"Kim has {other} {things}. {name} has {large} more. How many does {name} have?", other + large),
        (f"How many minutes are {small} hours and {large - 1} minutes?", 60 * small + large - 1),
        (f"What is {10 * small}% of {10 * large}?", small * large),
        (f"A field is {large} m long and {small} m wide. What is its perimeter?", 2 * (large + small)),
        (f"What is the average of {large} and {large + 2 * other}?", large + other),
        (f"Which number comes next: {large}, {large + small}, {large + 2 * small}?", large + 3 * small),
        (f"Solve {small}x + {large} = {small * other + large}.", other),
        (f"{name} is {large} years old. How old will {name} be in {small + 10} years?", large + small + 10),
        (f"A train goes at {other} km an hour for {small} hours. How far does it go?", other * small),
        (f"Which is the largest: {large * small}, {other * 3 + 1} or 150?", max(large * small, other * 3 + 1, 150)),
        (f"A coat of ${other + large} is reduced by ${large}. What is its new price?", other),
        (f"What is the remainder of {other} divided by {small}?", other % small),
        (f"A farm has {large} hens and {small} cows. How many legs do they have?", 2 * large + 4 * small),
        (f"Half of {name}'s {2 * other} {things} are old. How many are new?", other),
        (f"What does Python print for {large} + {other} * {small}?", large + other * small),
        (f"It is {small} degrees, and gets {large} degrees warmer. How warm is it then?", small + large),
        (f"{large * small} chairs stand in rows of {small}. How many rows are there?", large),
        (f"{name} scored {large}, {other} and {small} points. What is the total?", large + other + small),
        (f"How many days are {large} weeks?", 7 * large),
        (f"I double a number and add {small}, and get {2 * large + small}. What is the number?", large),
        (f"A tower was begun in {1800 + other} and took {large} years. When was it finished?", 1800 + other + large),
        (f"A ticket costs ${large}. What do {small} tickets cost?", large * small),
        (f"A bus drives {large} km before lunch and {other} km after it. How far does it drive?", large + other),
        (f"A book has {large + other} pages, and {name} has read {large}. How many pages remain?", other),
        (f"{small} friends share {large * small} {things} equally. How many does each get?", large),
        (f"{name} saves ${small} a day for {large} days, then spends $10. How much is left?", small * large - 10),
        (f"A rug measures {small} feet by {large} feet. What is its area?", small * large),
        (f"Two angles of a triangle have {large} and {other} degrees. What is the third?", 180 - large - other),
        (f"A recipe for 2 people takes {2 * large} g of rice. How much do {small + 1} need?", large * (small + 1)),
    ]


def distinct_lines(kinds: slice, count: int) -> list[str]:
    choose, problems = random.Random(0), dict[str, int]()
    while len(problems) < count:
        problems.update([choose.choice(one_of_each_kind(choose)[kinds])])
    return [
        json.dumps({"prompt": prompt, "system_prompt": "Be brief.", "max_tokens": 64, "answer": answer}) + "\n"
        for prompt, answer in problems.items()
    ]


def main(*paths: str, kinds: int = KINDS) -> None:
    lines = distinct_lines(slice(kinds), sum(COUNTS))
    parts = lines[: COUNTS[0]], lines[COUNTS[0] :], distinct_lines(slice(KINDS, KINDS + UNSEEN_KINDS), UNSEEN)
    for path, part in zip(paths, parts, strict=False):
        with Path(path).open("x") as file:
            file.writelines(part)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train")
    parser.add_argument("held_out")
    parser.add_argument("unseen", nargs="?", help="for problems of kinds that the first file has none of")
    parser.add_argument("--kinds", type=int, default=KINDS, choices=range(1, KINDS + 1), help="of the first two files")
    given = parser.parse_args()
    main(*filter(None, (given.train, given.held_out, given.unseen)), kinds=given.kinds)
