"""How often `evaluate`'s verdicts are false, and how often they find a gain of 15 points. Takes [TRIALS]."""

import sys

from tests.evaluation.simulation import NO_DIFFERENCE, TRUE_GAIN, share_found

SIZES = (4, 6, 8, 12, 20, 50, 200, 500)

if __name__ == "__main__":
    trials = int(sys.argv[1]) if sys.argv[1:] else 400
    print(f"{'False verdicts, by prompts':<32}" + "".join(f"{prompts:>7}" for prompts in SIZES))
    for name, trial in NO_DIFFERENCE.items():
        # A trial of nine runs takes nine times as long.
        count = trials // 4 if "nine" in name else trials
        print(f"{name:<32}" + "".join(f"{share_found(trial, prompts, count):>7.1%}" for prompts in SIZES), flush=True)
    for name, trial in TRUE_GAIN.items():
        print(f"Found on 200 prompts, {name}: {share_found(trial, 200, trials, ['better']):.0%}")
