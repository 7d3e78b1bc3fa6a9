"""`report`: a run's page, or one that overlays several."""

from pathlib import Path

from neuron_po.commands.arguments import local_output
from neuron_po.files import output_file
from neuron_po.learner.locations import PathLike, RunLike, location, run_path
from neuron_po.reports.differences import distinct_names
from neuron_po.runs.folder import REPORT
from neuron_po.runs.inputs import require_safe_output
from neuron_po.runs.view import RunView
from neuron_po.storage.bucket import is_url


def report(run: RunLike, *others: RunLike, output: PathLike | None = None) -> Path:
    """Write a run's report.html again or, for several, one page that overlays them: comparison.html."""
    from neuron_po.reports import page

    folders = [run_path(folder) for folder in (run, *others)]
    runs = [RunView.read(folder) for folder in folders]
    for view, name in zip(runs, distinct_names([location(one) for one in (run, *others)]), strict=True):
        view.name = name
    own = Path(REPORT) if is_url(location(run)) else folders[0] / REPORT
    target = Path(output) if output else Path("comparison.html") if others else own
    if target.resolve() != own.resolve():
        require_safe_output(local_output(target), [view.job for view in runs])
    with output_file(target) as file:
        file.write(page.render(runs))
    return target
