"""A trial's turn: a call of `fit`, which stops it and later resumes it, and then its standing."""

from copy import copy
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from neuron_po import console
from neuron_po.data.examples import Examples
from neuron_po.data.schedule import Schedule
from neuron_po.errors import Diverged, Refused
from neuron_po.evaluation.runs import damage_found
from neuron_po.job import Job, load_job
from neuron_po.learner.device import Device
from neuron_po.learner.locations import run_path
from neuron_po.learner.open import Model
from neuron_po.reports import sweep_view
from neuron_po.reports.figure_text import Report
from neuron_po.runs import checkpoints
from neuron_po.runs.folder import RunFolder
from neuron_po.runs.prompts import Seen, note_chosen_on, seen_prompts
from neuron_po.runs.s3.mirror import writable
from neuron_po.runs.stored import open_run
from neuron_po.runs.view import RunView
from neuron_po.sweeping.choosing import Chooser, Trial
from neuron_po.sweeping.grid import Grid, keys_at_edge, overrides_of, trial_name, trial_settings
from neuron_po.sweeping.halving import Standing
from neuron_po.sweeping.state import FOLDER, PAGE, SweepState
from neuron_po.training.fit import fit


@dataclass
class Turns:
    jobs: list[Job]
    grid: Grid
    examples: Examples
    chooser: Chooser
    state: SweepState
    device: Device
    fitting: dict[str, Any]
    overwrite: bool
    folders: dict[int, Path] = field(default_factory=dict)
    """This machine's copy of each trial that has had a turn here."""

    def steps(self, place: int) -> int:
        examples = copy(self.examples)
        examples.job = self.jobs[place]
        return Schedule(examples).steps

    def take(self, place: int, share: float) -> Standing:
        name, until = trial_name(place), max(int(share * self.steps(place)), 1)
        if known := self.state.standings.get(name, {}).get(until):
            return known
        about = " ".join(overrides_of(trial_settings(self.grid)[place]))
        console.say(f"{name} ({about}): to step {until} of {self.steps(place)}", "bold")
        try:
            # Only the winner gets the merged export that the job may ask for.
            trial, step = self._fit(place, load_job(self.jobs[place], {"packaging": "adapter"}), until)
            standing = self.chooser.standing(trial, step, self.device)
        except Diverged as error:
            standing = Standing(until, damage=[f"It diverged. {str(error).partition('. ')[0].rstrip('.')}."])
        self.state.note(name, until, standing)
        return standing

    def finish(self, place: int) -> Trial:
        """It trains no more. `fit` checks that it is still this job's run, and writes the packages that it lacks."""
        if place in self.folders and self.jobs[place].packaging == "adapter":
            return self._opened(place, self.steps(place))
        return self._fit(place, self.jobs[place], None)[0]

    def _fit(self, place: int, job: Job, until: int | None) -> tuple[Trial, int]:
        ranks, overwrite = self.device.ranks, self.overwrite and place not in self.folders
        result = fit(job, ranks, device=self.device, until=until, overwrite=overwrite, **self.fitting)
        self.folders[place], step = Path(result["folder"]), result["state"]["global_step"]
        if ranks.is_main:
            with writable(job.output_dir) as folder:
                note_chosen_on(folder, self.chooser.choosing)
        return self._opened(place, step), step

    def _opened(self, place: int, step: int) -> Trial:
        ranks, model, adapter, about = self.device.ranks, Model(self.jobs[place]), None, None
        if ranks.is_main:
            checkpoint = checkpoints.path_of(RunFolder(self.folders[place]), step)
            run = open_run(checkpoint if checkpoint.is_dir() else self.folders[place])
            adapter, seen = run.adapter(model.model_spec, model.weights).numpy(), seen_prompts(run)
            held_out = [np.intersect1d(one, self.chooser.prompts).tolist() for one in (seen.trained, seen.chosen_on)]
            about = [*held_out, seen.complete, damage_found(run.view())]
        trained, chosen_on, is_complete, findings = ranks.share(about)
        seen = Seen(np.array(trained, np.uint64), np.array(chosen_on, np.uint64), is_complete)
        return Trial(trial_name(place), model, torch.tensor(ranks.share_array(adapter)), seen, findings)

    def _view(self, place: int) -> RunView | None:
        """None for a trial that diverged before it saved anything."""
        try:
            view = RunView.read(self.folders.get(place) or run_path(self.jobs[place].output_dir))
        except Refused:
            return None
        view.name = trial_name(place)
        return view

    def report(
        self, output_dir: str, order: list[int], standings: dict[int, Standing], verdict: Report | None
    ) -> Report:
        """Also writes the page."""
        views, trials = [self._view(place) for place in range(len(self.jobs))], list[Report]()
        for place, (own, view) in enumerate(zip(trial_settings(self.grid), views, strict=True)):
            steps, standing = view.state["global_step"] if view else 0, asdict(standings[place])
            about = {"name": trial_name(place), "path": self.jobs[place].output_dir, "settings": own}
            progress = {"steps": steps, "planned_steps": self.steps(place), "finished": steps == self.steps(place)}
            trials.append(about | progress | {key: standing[key] for key in ("figure", "damage")})
        best = trials[order[0]] if verdict else None
        result = {
            "best": best and best["path"],
            "overrides": overrides_of(best["settings"]) if best else [],
            "at_edge": keys_at_edge(self.grid, best["settings"]) if best else [],
            "decided_by": next(filter(None, (standings[place].decided_by for place in order)), None),
            "chosen_on": len(self.chooser.choosing),
            "verdict": verdict and verdict["verdict"],
            "evaluation": verdict,
            "is_reward_model": self.jobs[0].objective.is_reward_model,
            "trials": trials,
            "ranking": [trial_name(place) for place in order],
            "page": f"{output_dir.rstrip('/')}/{FOLDER}/{PAGE}",
        }
        assert self.state.folder is not None
        with self.state.folder.writing() as scratch:
            (scratch / PAGE).write_text(sweep_view.render(result, list(filter(None, views))), encoding="utf-8")
        return result
