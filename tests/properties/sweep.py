"""The long profile: every law on many seeded flows, with no shrinking, so that each flow is cheap.

From tests/: python -m properties.sweep 100000
"""

import argparse
import sys
from collections import Counter

from flowgraph.testing import random_flow
from properties.laws import LAWS, PLENTY, Trial


def trial_of(seed):
    narrower = [{}, {"blocks": ["each"]}, {}, {"blocks": ["each", "try", "route"]}, {}][seed // 7 % 5]
    case = random_flow(seed, max_steps=3 + seed % 7, **narrower)
    return Trial(case, concurrency=(1, 2, 3, PLENTY, PLENTY)[seed % 5], pace=seed % 4)


def broken_laws(seed):
    try:
        trial = trial_of(seed)
    except Exception as error:
        return {"compiles": error}
    broken = {}
    # It takes a further run, and few flows are needed to test a counter.
    for law in LAWS if seed % 3 == 0 else LAWS[:-1]:
        try:
            law(trial)
        except Exception as error:
            broken[law.__name__] = error
    return broken


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("flows", type=int)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    arguments = parser.parse_args()
    tally = Counter()
    for done, seed in enumerate(range(arguments.first, arguments.first + arguments.flows), 1):
        broken = broken_laws(seed)
        tally.update(broken.keys())
        for law, error in broken.items():
            print(f"seed {seed}: {law}: {error!r:.300}", flush=True)
        if done % 1000 == 0 or done == arguments.flows:
            print(f"{done:,} flows; broken: {dict(tally) or 'nothing'}", flush=True)
    sys.exit(bool(tally))


if __name__ == "__main__":
    main()
