"""Fits `tile_cost.Costs` to what time_tilings.py measured, and shows where the planner errs."""

import argparse
import pickle
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from jax_sbgemm._plan.tile_cost import COSTS, Costs, estimate_seconds


def estimates(timed, gpu, costs):
    """Only the first launch of a split sum was timed."""
    costs = costs._replace(second_launch=0)
    return np.array([estimate_seconds(tiling, gpu, costs=costs) for tiling, _ in timed])


def regret(estimated, measured):
    """How much slower than the best tiling the chosen one is, smoothed over near ties."""
    odds = (estimated / estimated.min()) ** -65
    return np.average(np.log(measured / measured.min()), weights=odds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("timings", type=Path)
    parser.add_argument("names", nargs="*", default=Costs._fields, help="the constants to fit")
    options = parser.parse_args()
    gpu, timings = pickle.loads(options.timings.read_bytes())
    measured = {case: np.array([time for _, time in timed]) for case, timed in timings.items()}
    start = np.log([getattr(COSTS, name) for name in options.names])

    def costs_at(values):
        return COSTS._replace(**dict(zip(options.names, values, strict=True)))

    def residuals(logarithms):
        # Choosing well matters most, and what the data do not settle should stay put.
        costs, parts = costs_at(np.exp(logarithms).tolist()), [0.15 * (logarithms - start)]
        for case, timed in timings.items():
            estimated = estimates(timed, gpu, costs)
            errors = np.log(estimated / measured[case]) * min(1, 8 / len(timed)) ** 0.25
            parts += 0.6 * errors, 1.5 * (errors - errors.mean())
            parts.append([10 * regret(estimated, measured[case])])
        return np.concatenate(parts)

    fit = least_squares(residuals, start, loss="soft_l1", f_scale=0.08, max_nfev=10)
    costs = costs_at(float(f"{value:.3g}") for value in np.exp(fit.x))
    for case, timed in timings.items():
        chosen, chosen_seconds = timed[estimates(timed, gpu, costs).argmin()]
        best, best_seconds = timed[measured[case].argmin()]
        if chosen_seconds > 1.05 * best_seconds:
            print(f"{case} takes {chosen_seconds / best_seconds:.2f} times as long as it could")
            print(f"  chosen: {chosen}, {chosen.engine}\n  best:   {best}, {best.engine}")
    print(costs)


if __name__ == "__main__":
    main()
