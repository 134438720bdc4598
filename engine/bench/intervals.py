"""95% confidence intervals, for an accuracy and for a ratio of speeds."""

from math import exp, log, sqrt
from statistics import pvariance

Z_95 = 1.96
T_95 = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23)  # Student's, from 1 degree of freedom on

Work = tuple[int, float]  # tokens, and the seconds that they took


def wilson_interval(right: int, count: int) -> list[float]:
    centre, half = right + Z_95**2 / 2, Z_95 * sqrt(right * (count - right) / count + Z_95**2 / 4)
    return [(centre + sign * half) / (count + Z_95**2) for sign in (-1, 1)]


def ratio_interval(ratio: float, ours: list[Work], theirs: list[Work]) -> list[float] | None:
    """Returns the interval round a ratio of two speeds that were measured in the same turns, or None for too few.

    It is a jackknife: the ratio's logarithm is computed without each turn in turn.
    """
    turns = [(*a, *b) for a, b in zip(ours, theirs, strict=True) if all(a) and all(b)]
    if (freedom := len(turns) - 1) < 1:
        return None
    sums = [sum(column) for column in zip(*turns, strict=True)]
    rests = [[whole - part for whole, part in zip(sums, turn, strict=True)] for turn in turns]
    error = sqrt(freedom * pvariance(log(a / b) - log(c / d) for a, b, c, d in rests))
    half = error * (T_95[freedom - 1] if freedom <= len(T_95) else Z_95 + 2.6 / freedom)
    return [ratio * exp(-half), ratio * exp(half)]
