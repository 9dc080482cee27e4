"""What a call cost, by the list prices in litellm's table."""

import re

from flowgraph.models.catalog import Listing

_INPUT, _OUTPUT = "input_cost_per_token", "output_cost_per_token"
_LONG_CONTEXT = re.compile(rf"{_INPUT}_above_(\d+)k_tokens")


class Prices:
    def __init__(self, listing: Listing) -> None:
        self._listing = listing
        self._tiers: list[Listing] = listing.get("tiered_pricing") or []
        self._thresholds = sorted(int(found[1]) for key in listing if (found := _LONG_CONTEXT.fullmatch(key)))
        self.known = all(_INPUT in rates and _OUTPUT in rates for rates in self._tiers or [listing])

    def cost(
        self, *, prompt: int, cache_read: int, cache_written: int, output: int, reasoning: int, service_tier: str | None
    ) -> float | None:
        """In US dollars. Both cache counts are part of `prompt`, and `reasoning` is part of `output`."""
        if not self.known:
            return None
        rates = self._listing
        if self._tiers:
            rates = next((tier for tier in self._tiers if prompt <= tier["range"][1]), self._tiers[-1])
        # A long prompt puts the whole call, not just its excess, at the higher rate.
        lengths = [f"_above_{size}k_tokens" for size in reversed(self._thresholds) if prompt > size * 1000]
        suffixes = [length + tier for length in (*lengths, "") for tier in (f"_{service_tier}", "")]

        def rate(key: str, otherwise: float = 0.0) -> float:
            for suffix in suffixes:
                if (found := rates.get(key + suffix)) is not None:
                    return float(found)
            return otherwise

        input_rate, output_rate = rate(_INPUT), rate(_OUTPUT)
        return (
            max(prompt - cache_read - cache_written, 0) * input_rate
            + cache_read * rate("cache_read_input_token_cost", input_rate)
            + cache_written * rate("cache_creation_input_token_cost", input_rate)
            + max(output - reasoning, 0) * output_rate
            + reasoning * rate("output_cost_per_reasoning_token", output_rate)
            + rate("input_cost_per_request")
        )
