"""A line search for the strong Wolfe conditions (Nocedal and Wright, Numerical Optimization, section 3.5)."""

import math
from collections.abc import Callable
from typing import NamedTuple

SUFFICIENT_DECREASE = 1e-4  # c₁
CURVATURE_RATIO = 0.9  # c₂


class SearchPoint(NamedTuple):
    step: float
    loss: float
    slope: float  # the directional derivative


def find_cubic_minimum(a: SearchPoint, b: SearchPoint, low: float, high: float) -> float:
    """Return the minimizer of the cubic through `a` and `b` clamped to [low, high], or the midpoint if it has none."""
    d1 = a.slope + b.slope - 3 * (a.loss - b.loss) / (a.step - b.step)
    discriminant = d1 * d1 - a.slope * b.slope
    if 0 <= discriminant < math.inf:
        d2 = math.copysign(math.sqrt(discriminant), b.step - a.step)
        if denominator := b.slope - a.slope + 2 * d2:
            minimizer = b.step - (b.step - a.step) * (b.slope + d2 - d1) / denominator
            return min(max(minimizer, low), high)
    return (low + high) / 2


def search_strong_wolfe(
    evaluate: Callable[[float], SearchPoint], start: SearchPoint, step: float, max_evaluations: int
) -> SearchPoint:
    """Return a point that satisfies both conditions, or else the best one found. The first step tried is `step`."""
    best = start
    bracket_end = None  # once set, an acceptable step lies between it and `best`
    for _ in range(max_evaluations):
        previous_best = best
        point = evaluate(step)
        has_decreased = point.loss <= start.loss + SUFFICIENT_DECREASE * step * start.slope and point.loss < best.loss
        if not has_decreased:
            bracket_end = point
        elif abs(point.slope) <= -CURVATURE_RATIO * start.slope:
            return point
        else:
            if point.slope * (bracket_end.step - best.step if bracket_end else 1) >= 0:
                bracket_end = best
            best = point
        if bracket_end is None:
            step = find_cubic_minimum(previous_best, best, step + 0.01 * (step - previous_best.step), 10 * step)
            continue
        low, high = sorted((best.step, bracket_end.step))
        width = high - low
        if width * -start.slope <= 1e-8 * abs(start.loss) or width <= 1e-7 * high:
            break  # the losses within the bracket are equal in float32
        step = find_cubic_minimum(best, bracket_end, low + width / 10, high - width / 10)
    return best
