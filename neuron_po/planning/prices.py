"""The chips' documented rates and the instances' prices, from prices.yaml."""

from functools import cache
from pathlib import Path

from pydantic import BaseModel
from ruamel.yaml import YAML


class Price(BaseModel):
    dollars: float
    """For one instance and hour."""
    terms: str


class ChipRates(BaseModel):
    """Of one device, in a second."""

    flops: dict[str, float]
    """By precision."""
    elementwise: float
    bytes: float


class PriceList(BaseModel):
    rates: dict[str, ChipRates]
    prices_date: str
    prices: dict[str, Price]
    share_of_peak: tuple[float, float]
    share_of_peak_source: str
    compile_minutes: tuple[float, float]
    start_minutes: tuple[float, float]
    disk_bytes_a_second: tuple[float, float]


@cache
def price_list() -> PriceList:
    return PriceList.model_validate(YAML(typ="safe").load(Path(__file__).with_suffix(".yaml")))
