"""Write a run's result as other programs load it: a PEFT adapter, or a merged model."""

import posixpath
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

from torch import Tensor

from neuron_po import console
from neuron_po.data.tokenize.renderer import Renderer
from neuron_po.errors import RunFailed
from neuron_po.exporting import card
from neuron_po.exporting.files import require_exportable, save_base_config, save_tokenizer
from neuron_po.exporting.merging import merged_dtype, save_merged
from neuron_po.exporting.serving import serving_warnings
from neuron_po.files import FORMAT_VERSION, digest_files, names_under, read_json, write_json
from neuron_po.job import Job
from neuron_po.model.describe.model_spec import ModelSpec
from neuron_po.model.describe.peft_files import ADAPTER_CONFIG
from neuron_po.model.weights.adapter_files import save_adapter
from neuron_po.model.weights.weights import Weights
from neuron_po.runs import migrate, own_tokenizer
from neuron_po.runs.exports import Progress, is_setting, require_replaceable
from neuron_po.runs.folder import CARD, EXPORT_MARKER, MERGED, RUN, RunFolder
from neuron_po.runs.identity import model_digests
from neuron_po.runs.view import RunView

Layout = dict[str, str]
"""Each package, with the folder that it goes into."""


@dataclass
class Export:
    """All that goes into a package."""

    run: RunFolder
    view: RunView
    model_spec: ModelSpec
    renderer: Renderer
    weights: Weights
    adapter: Tensor
    progress: Progress
    job: Job
    """With what this export overrides."""
    model_digest: str
    """Of the base model that the run trained on."""

    @cached_property
    def dtype(self) -> str:
        return merged_dtype(self.job, self.model_spec, self.weights)

    def save(self, folder: Path, layout: Layout, with_front_card: bool) -> None:
        require_exportable(self.model_spec, self.renderer, self.weights, merged=MERGED in layout)
        for package, place in layout.items():
            self._save_package(package, folder / place)
        if with_front_card and not (folder / CARD).exists():
            shutil.copyfile(folder / next(iter(layout.values())) / CARD, folder / CARD)

    def _save_package(self, package: str, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        if package == MERGED:
            with self._on_the_trained_base():
                save_merged(self.model_spec, self.renderer, self.weights, self.adapter, self.dtype, folder)
        else:
            save_adapter(self.model_spec, self.adapter, folder)
            _name_base(self.job.model, folder)
            save_base_config(self.model_spec, folder)
            save_tokenizer(self.model_spec, self.renderer, self.weights, folder)
        for name, source in own_tokenizer.files(self.run).items():
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(source, folder / name)
        for warning in serving_warnings(self.model_spec, package == MERGED):
            console.warn(warning)
        text = card.render(
            self.view, self.model_spec, self.renderer, package == MERGED, self.dtype, self.progress.finished
        )
        (folder / CARD).write_text(text, encoding="utf-8")
        write_json(folder / EXPORT_MARKER, {"format_version": FORMAT_VERSION, **asdict(self.progress)})

    @contextmanager
    def _on_the_trained_base(self) -> Iterator[None]:
        """A merge reads the base model's files again, perhaps days after training did."""

        def stamps() -> list[tuple[int, int]]:
            return [(path.stat().st_ino, path.stat().st_ctime_ns) for path in self.weights.checkpoint.files]

        replaced = RunFailed(
            f"model: the weights of {self.job.model} are not those that the run trained on, so nothing is merged. "
            "The run's checkpoints hold its adapter. Restore the weights, and run the same command again."
        )
        if not all(path.is_file() for path in self.weights.checkpoint.files):
            raise replaced
        before = stamps()
        if model_digests(self.model_spec, self.weights)["model"] != self.model_digest:
            raise replaced
        yield
        if stamps() != before:
            raise replaced

    def write(self, target: RunFolder, layout: Layout, key: str = "output_dir", with_front_card: bool = False) -> None:
        """Put the packages into `target`, instead of what an earlier export left there."""
        places = list(layout.values())
        markers = [posixpath.join(place, EXPORT_MARKER) for place in places]
        # A folder that is not a run's holds one export, whatever its layout was.
        prefixes = tuple(f"{place}/" for place in places) if (target.path / RUN).exists() else ""
        earlier = [name for name in target.ledger() if name.startswith(prefixes)]
        require_replaceable(target, places, key)
        with target.writing(last=markers, key=key) as scratch:
            self.save(scratch, layout, with_front_card and not target.changed([CARD]))
            # Another precision may need fewer files, and a stale one would be loaded with the new.
            stale = [name for name in earlier if not (scratch / name).exists()]
            target.require_unchanged(_outdated_settings(target, scratch, earlier), key)
            for name in migrate.possibly_edited(target.path, target.ledger(), self.progress.trained_steps):
                if name in earlier:
                    (scratch / name).unlink(missing_ok=True)
            target.leave_changed(scratch)
            target.require_unchanged(names_under(scratch), key)
            target.remove([*markers, *stale], first=markers)


def _name_base(model: str, adapter: Path) -> None:
    """As the job gave it, and not as the local copy of a URL. A folder's path means nothing elsewhere."""
    name = None if Path(model).is_absolute() else model
    write_json(adapter / ADAPTER_CONFIG, read_json(adapter / ADAPTER_CONFIG) | {"base_model_name_or_path": name})


def _outdated_settings(target: RunFolder, scratch: Path, earlier: list[str]) -> list[str]:
    """Of an earlier export's files, those that the new one in `scratch` changes or drops: an edit would misread it."""
    ledger = target.ledger()

    def is_the_same(name: str) -> bool:
        return (scratch / name).is_file() and digest_files([scratch / name]) in (ledger[name] or ())

    return [name for name in earlier if is_setting(name) and not is_the_same(name)]
