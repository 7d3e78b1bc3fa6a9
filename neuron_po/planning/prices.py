"""The chips' peak rates and the instances' prices, from prices.yaml."""

from functools import cache
from pathlib import Path

from pydantic import BaseModel
from ruamel.yaml import YAML

from neuron_po.backends.hardware import Chip


class Price(BaseModel):
    dollars: float
    """For one instance and hour."""
    terms: str


class PriceList(BaseModel):
    peaks: dict[str, dict[str, float]]
    prices_date: str
    prices: dict[str, Price]
    share_of_peak: tuple[float, float]
    share_of_peak_source: str
    compile_minutes: tuple[float, float]

    def peak(self, chip: Chip, precision: str, workers: int) -> float | None:
        """FLOP/s; None for a chip that is not listed."""
        if chip.name not in self.peaks:
            return None
        return 1e12 * self.peaks[chip.name][precision] * workers / chip.workers_per_device


@cache
def price_list() -> PriceList:
    return PriceList.model_validate(YAML(typ="safe").load(Path(__file__).with_suffix(".yaml")))
