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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("timings", type=Path)
    gpu, timings = pickle.loads(parser.parse_args().timings.read_bytes())
    measured = {case: np.array([time for _, time in timed]) for case, timed in timings.items()}

    def residuals(logarithms):
        costs = Costs(*np.exp(logarithms).tolist())
        errors = [np.log(estimates(timings[case], gpu, costs) / measured[case]) for case in timings]
        # Ranking a case's tilings matters most, and what the data do not settle should stay put.
        ranking = [1.5 * (each - each.mean()) for each in errors]
        drift = 0.08 * (logarithms - np.log(COSTS))
        return np.concatenate([*ranking, *(0.6 * each for each in errors), drift])

    fit = least_squares(residuals, np.log(COSTS), loss="soft_l1", f_scale=0.08, max_nfev=9)
    costs = Costs(*(float(f"{value:.3g}") for value in np.exp(fit.x)))
    for case, timed in timings.items():
        chosen, chosen_seconds = timed[estimates(timed, gpu, costs).argmin()]
        best, best_seconds = timed[measured[case].argmin()]
        if chosen_seconds > 1.05 * best_seconds:
            print(f"{case} takes {chosen_seconds / best_seconds:.2f} times as long as it could")
            print(f"  chosen: {chosen}, {chosen.engine}\n  best:   {best}, {best.engine}")
    print(costs)


if __name__ == "__main__":
    main()
