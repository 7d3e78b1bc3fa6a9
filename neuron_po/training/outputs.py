"""What the first rank writes into the run's folder, and when."""

import json
import math
import shutil
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from neuron_po import console
from neuron_po.data.saved import save_examples
from neuron_po.data.schedule import Schedule
from neuron_po.errors import Refused
from neuron_po.exporting.files import require_exportable, save_tokenizer
from neuron_po.exporting.merging import merged_dtype
from neuron_po.exporting.packages import Export
from neuron_po.files import FORMAT_VERSION, files_under, write_json
from neuron_po.job import Job
from neuron_po.job.loading import dump_job
from neuron_po.model.describe.peft_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, TOKENIZER_FILES
from neuron_po.model.weights.weights import Weights
from neuron_po.planning.setup import Setup
from neuron_po.reports import page
from neuron_po.runs import checkpoints, exports, prompts, starting
from neuron_po.runs.exports import Progress
from neuron_po.runs.folder import (
    EXAMPLES,
    MERGED,
    REPORT,
    ROLLOUTS,
    RUN,
    SCORES,
    START_ADAPTER,
    START_TOKENIZER,
    RunFolder,
)
from neuron_po.runs.history import History
from neuron_po.runs.record import RunRecord
from neuron_po.runs.view import INSIGHTS, JOB, TRAINER_STATE, RunView
from neuron_po.training.reference import write_scores


def write_job(job: Job, precision: str, folder: Path) -> None:
    """With the precision that the run settled on."""
    (folder / JOB).write_text(dump_job(job.model_copy(update={"precision": precision})), encoding="utf-8")


class Outputs:
    def __init__(
        self, setup: Setup, given: Job, folder: RunFolder, schedule: Schedule, weights: Weights, data: dict[str, Any]
    ) -> None:
        """`given` is the job as the user wrote it, which names originals where `setup.job` names local copies."""
        self.setup, self.folder, self.schedule, self.weights, self.data = setup, folder, schedule, weights, data
        self.job, self.model_spec = given.model_copy(update={"precision": setup.choice.precision}), setup.model_spec
        self.parameters = sum(
            math.prod(shape) for name, shape in self.model_spec.parameters.items() if self.model_spec.holds(name)
        )

    def _packages(self) -> list[str]:
        """What the job asks for, and what was exported on the way, which would otherwise stay half-trained."""
        return sorted({*exports.PACKAGES[self.job.packaging], *exports.held_packages(self.folder)})

    def check(self, fresh: bool) -> None:
        """Meet now whatever could fail at the end."""
        packages = exports.PACKAGES[self.job.packaging] if fresh else self._packages()
        starting.require_nothing_in_the_way(self.job, self.folder, fresh)
        self._require_space(packages)
        require_exportable(self.model_spec, self.setup.renderer, self.weights, merged=MERGED in packages)

    def _require_space(self, packages: list[str]) -> None:
        # float32 weights, two moments, and perhaps the best weights.
        checkpoint = 4 * self.model_spec.trainable_count * (3 + self.job.train.load_best_model_at_end)
        merged = 0
        if MERGED in packages:
            merged = self.parameters * (4 if merged_dtype(self.job, self.model_spec, self.weights) == "float32" else 2)
        need = checkpoint * (1 + (self.job.train.save_total_limit or 1)) + merged
        if not self.folder.present(f"{EXAMPLES}/"):
            need += sum(store.ids.nbytes for store in self.schedule.examples.stores)
        held = sum(path.stat().st_size for path in files_under(self.folder.path) if "checkpoint-" in path.parent.name)
        if (free := shutil.disk_usage(self.folder.path).free) + held < need:
            raise Refused(
                f"output_dir: the run will write about {console.size(need)}, and the disk has {console.size(free)} "
                "free. Free some space, or choose another."
            )

    def begin(self, record: RunRecord, fresh: bool, keeps_examples: bool) -> None:
        """A bucket is waited for here, so that it never holds one run's run.json beside another's checkpoints."""
        if fresh:
            self.folder.remove(self.folder.ledger(), first=[RUN], wait=True)
        elif self.folder.is_altered(SCORES):
            self.folder.remove([SCORES])
        with self.folder.writing(last=[RUN], wait=True) as scratch:
            if not self.folder.changed([JOB]):
                write_job(self.job, self.setup.choice.precision, scratch)
            record.write(scratch)
            examples = self.schedule.examples
            if not keeps_examples:
                save_examples(examples, scratch / EXAMPLES)
            hashes = examples.text_hashes[examples.train], examples.text_hashes[examples.eval]
            if seen := prompts.of_new_run(self.job, self.folder, *hashes, is_resumed=not fresh):
                seen.write(scratch)
            if not self.folder.present(f"{START_TOKENIZER}/"):
                (scratch / START_TOKENIZER).mkdir()
                save_tokenizer(self.model_spec, self.setup.renderer, self.weights, scratch / START_TOKENIZER)
            if fresh and (start := self.model_spec.adapter):
                (scratch / START_ADAPTER).mkdir()
                for pattern in (ADAPTER_CONFIG, ADAPTER_WEIGHTS, *TOKENIZER_FILES):
                    for path in filter(Path.is_file, start.glob(pattern)):
                        shutil.copyfile(path, scratch / START_ADAPTER / path.name)

    def keep_reference(self, scores: np.ndarray) -> None:
        with self.folder.writing() as scratch:
            write_scores(scratch / SCORES, scores)

    def keep_rollouts(self, step: int, groups: Iterable[dict[str, Any]]) -> None:
        with self.folder.writing() as scratch:
            (scratch / ROLLOUTS).mkdir()
            lines = "".join(json.dumps(group) + "\n" for group in groups)
            (scratch / ROLLOUTS / f"step-{step}.jsonl").write_text(lines, encoding="utf-8")

    def _write_state(self, scratch: Path, history: History, finished: bool) -> RunView:
        state = history.trainer_state(self.schedule, self.parameters, finished)
        insights = {"format_version": FORMAT_VERSION, "seconds": history.seconds, "data": self.data} | history.insights
        write_json(scratch / TRAINER_STATE, state)
        write_json(scratch / INSIGHTS, insights)
        view = RunView(self.folder.path.name, self.job, state, insights)
        (scratch / REPORT).write_text(page.render([view]), encoding="utf-8")
        return view

    def save_checkpoint(self, checkpoint: checkpoints.Checkpoint, with_report: bool) -> None:
        checkpoints.save(self.folder, self.model_spec, checkpoint, self.job.train.save_total_limit)
        if with_report:
            with self.folder.writing() as scratch:
                self._write_state(scratch, checkpoint.history, finished=False)

    def finish(self, record: RunRecord, history: History, adapter: Tensor, finished: bool) -> None:
        """`finished` is false for a run that a callback stopped: it gets its exports, and can be resumed."""
        with self.folder.writing() as scratch:
            view = self._write_state(scratch, history, finished=True)
        best = history.best_step if self.job.train.load_best_model_at_end else None
        progress = Progress(best or history.step, history.step, finished)
        export = Export(
            self.folder,
            view,
            self.model_spec,
            self.setup.renderer,
            self.weights,
            adapter,
            progress,
            self.job,
            record.identity["model"],
        )
        export.write(self.folder, {package: package for package in self._packages()}, with_front_card=True)
        with self.folder.writing() as scratch:
            replace(record, finished=finished).write(scratch)
