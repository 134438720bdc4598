"""What each source says for a candidate token, in the coarse terms that `confidence` weighs."""

from bisect import bisect
from collections.abc import Sequence

from spd.speculation.lookup.confidence import Evidence
from spd.speculation.sampling import Draw
from spd.speculation.tree import Guess

LENGTHS = (2, 3, 4, 6, 9, 16, 32)
SHARES = (0.15, 0.4, 0.65, 0.99)
CHANCES = (0.03, 0.08, 0.2, 0.4, 0.65, 0.9)
HEAD_CHANCES = (0.01, 0.02, 0.04, 0.07, 0.12, 0.2, 0.3, 0.45, 0.6, 0.75, 0.87, 0.95, 0.99)
UNIFORMS = (0.03, 0.1, 0.25, 0.45, 0.65, 0.8, 0.9, 0.96, 0.99)
LEAST_CHANCE = 0.005


def from_matches(evidence: Evidence, matches: dict[int, int], tokens: Sequence[int], prompt_length: int) -> None:
    votes: dict[int, list[tuple[int, int]]] = {}
    for position, length in matches.items():
        votes.setdefault(tokens[position], []).append((length, position))
    longest, total = max(matches.values(), default=0), sum(length**2 for length in matches.values()) or 1
    latest = max(matches, key=lambda position: (matches[position], position), default=0)
    for token, own in votes.items():
        length, position = max(own)
        size, share = bisect(LENGTHS, length), bisect(SHARES, sum(length**2 for length, _ in own) / total)
        standing = "latest" if position == latest else "longest" if length == longest else "shorter"
        evidence.setdefault(token, []).extend(
            (
                f"match {size} {standing}",
                f"votes {min(len(own), 3)} {share}",
                f"{'prompt' if position < prompt_length else 'output'} {min(size, 4)}",
            )
        )


def from_ngrams(evidence: Evidence, recalled: list[tuple[int, int, dict[int, float]]]) -> None:
    for order, visits, chances in recalled:
        for token, chance in chances.items():
            if chance >= LEAST_CHANCE:
                evidence.setdefault(token, []).append(f"habit {order} {bisect(CHANCES, chance)} {visits > 1:d}")


def with_head(evidence: Evidence, guesses: Sequence[Guess]) -> Evidence:
    """The less the head leaves for other tokens, the less likely it is that all of its own are wrong."""
    merged = {token: [*features, "lookup"] for token, features in evidence.items()}
    rest = f"rest {bisect(CHANCES, 1 - sum(guess.probability for guess in guesses))}"
    for token, chance in guesses:
        if chance >= LEAST_CHANCE:
            both = ["both"] * (token in merged)
            merged.setdefault(token, []).extend((f"head {bisect(HEAD_CHANCES, chance)}", rest, *both))
    return merged


def from_noise(evidence: Evidence, draw: Draw) -> None:
    """The noise that the target will add is known already. The hotter the sampling, the more it decides."""
    warmth = "hot" if draw.sampler.temperature > 0.5 else "cool"
    for (token, features), value in zip(evidence.items(), draw.uniforms(evidence), strict=True):
        counted = "again" if features[-1].startswith(("rest", "both")) else "new"  # the head has seen it
        evidence[token] = [*features, f"noise {warmth} {counted} {bisect(UNIFORMS, value)}"]
