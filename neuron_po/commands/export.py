"""`export`: a run's adapter and merged model, into its own folder or elsewhere."""

from pathlib import Path
from typing import Any

from neuron_po.job import Overrides
from neuron_po.learner.locations import PathLike, RunLike, location
from neuron_po.learner.process import as_guest


def export(run: RunLike, *, overrides: Overrides = (), to: PathLike | None = None, public: bool = False) -> list[Any]:
    """Write a run's adapter and merged model, or what a `packaging` override says. Returns their folders or URLs.

    `to` is a folder, s3://bucket/prefix or hf://owner/repo, which is private unless `public`.
    """
    source, target = location(run), None if to is None else location(to, "--to")
    with as_guest():
        from neuron_po.exporting.shipping import export as write

        return [place if "://" in place else Path(place) for place in write(source, overrides, target, public)]
