"""Ray against threads on a CPU-bound fan-out, and the steps a second at which the driver becomes the limit.

Run `python benchmarks/ray_executor.py` on a quiet machine.
"""

import argparse
import os
import statistics
import time

from flowgraph import Flow


def crunch(size: int) -> int:
    return sum(number * number % 7 for number in range(size))


def nothing(item: int) -> int:
    return item


def measure(flow: Flow, items: list[int], executor: str, concurrency: int) -> tuple[float, float, list[int]]:
    """Seconds on the clock, seconds of the driver's CPU over all its threads, and the output."""
    clock, cpu = time.perf_counter(), time.process_time()
    output = flow.run(items, executor=executor, concurrency=concurrency).output
    return time.perf_counter() - clock, time.process_time() - cpu, output


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--size", type=int, default=3_000_000, help="loop length of one CPU-bound item")
    parser.add_argument("--steps", type=int, default=3000, help="empty steps in a round")
    settings = parser.parse_args()
    cores = os.cpu_count() or 1
    heavy, empty = Flow("each(task) { crunch }", [crunch]), Flow("each(task) { nothing }", [nothing])

    started, *_ = measure(heavy, [settings.size] * 2 * cores, "ray", 16)
    print(f"{cores} cores; medians of {settings.rounds} rounds; Ray's start and warm-up, left out: {started:.1f} s")

    items, threads, ray = [settings.size + n for n in range(8 * cores)], [], []
    for _ in range(settings.rounds):  # in turn, so that a drift in the machine's speed falls on both
        on_threads, _, expected = measure(heavy, items, "threads", len(items))
        on_ray, _, output = measure(heavy, items, "ray", len(items))
        assert output == expected
        threads.append(on_threads)
        ray.append(on_ray)
    slow, fast = statistics.median(threads), statistics.median(ray)
    print(f"CPU-bound fan-out of {len(items)}: threads {slow:.2f} s, Ray {fast:.2f} s, {slow / fast:.2f}x")

    rounds = [measure(empty, list(range(settings.steps)), "ray", 64) for _ in range(settings.rounds)]
    clock, cpu = (statistics.median(taken[part] for taken in rounds) for part in (0, 1))
    print(f"empty steps: {settings.steps / clock:,.0f} a second, with driver and workers on the same cores")
    print(f"driver CPU: {cpu / settings.steps * 1e6:,.0f} us a step; one core's worth at {settings.steps / cpu:,.0f}/s")


if __name__ == "__main__":
    main()
