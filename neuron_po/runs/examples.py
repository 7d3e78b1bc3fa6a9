"""start_examples/: a run's own token ids, split and cuts. It resumes from these, whatever changes in reading."""

from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from neuron_po import console
from neuron_po.data.cutting import LengthLimits
from neuron_po.data.examples import Examples, load_examples
from neuron_po.data.saved import INDEX, open_examples, source_digest
from neuron_po.data.sources.sources import Reader, as_reader
from neuron_po.data.tokenize.renderer import load_renderer
from neuron_po.distributed.ranks import Ranks
from neuron_po.errors import NeuronPoError, Refused, first_line
from neuron_po.files import digest_files, digest_json, home, names_under, replacing
from neuron_po.planning.setup import Setup, describe_model
from neuron_po.runs import migrate, own_tokenizer
from neuron_po.runs.folder import EXAMPLES, RunFolder
from neuron_po.runs.identity import READING_KEYS, differences, dotted
from neuron_po.runs.record import Identity
from neuron_po.runs.s3.fetching import local_inputs
from neuron_po.runs.starting import Start, stored_job
from neuron_po.runs.stored import StoredRun

TRAIN, EVAL = "dataset.train", "dataset.eval"
BLOCK_BYTES = 64 * 2**20


@dataclass
class TrainingData:
    examples: Examples
    inputs: Identity
    changes: dict[str, str] = field(default_factory=dict)
    """Where these are not the examples of the run in the folder: what has changed."""
    is_kept: bool = False
    """Whether they were read from the run's own files."""


class Sources:
    """The data that `train` was given, from Python or by the job. Each part is opened once, when it is needed."""

    def __init__(self, setup: Setup, train: Any, evaluation: Any) -> None:
        self.setup, self.from_python = setup, {TRAIN: train, EVAL: evaluation}
        self._readers: dict[str, Reader] = {}

    @cached_property
    def _keys(self) -> dict[str, Any]:
        return dotted(self.setup.job)

    def reader(self, key: str) -> Reader | None:
        if key not in self._readers:
            job, given = self.setup.job, self.from_python[key]
            if given is None and not isinstance(self._keys[key], float | None):
                alone = job.dataset.model_copy(update={"eval" if key == TRAIN else "train": None})
                local = local_inputs(job.model_copy(update={"dataset": alone}), weights=False, template=False)
                given = local.dataset.train if key == TRAIN else local.dataset.eval
            if given is None:
                return None
            self._readers[key] = as_reader(given, key)
        return self._readers[key]

    def examples(self, tokenizer: Path | None = None) -> Examples:
        """`tokenizer` is a run's own copy, which is used unless the job now has another template."""
        if self.reader(TRAIN) is None:
            raise Refused(f"{TRAIN}: is required")
        setup = self.setup
        if tokenizer:
            own = describe_model(setup.job, setup.kept.date, load_renderer(setup.job, str(tokenizer), setup.kept.date))[
                0
            ]
            setup = replace(setup, renderer=own) if own.template == setup.renderer.template else setup
        return setup.load_examples(self.reader(TRAIN), self.reader(EVAL))

    def contents(self, key: str) -> Any:
        """A digest of a part's records and of each source's own keys. For a held-out fraction, that number."""
        if (reader := self.reader(key)) is None:
            return self._keys[key]
        about = {"path", "name", "subset", "split", "revision", "data_files"}
        own_keys = [
            source and source.model_dump(exclude=about, exclude_defaults=True) for source, _ in reader.per_source()
        ]
        return digest_json([source_digest(reader), [keys or None for keys in own_keys]])

    def reading(self) -> Identity:
        """All but the records themselves that the examples follow from, and that the run's identity leaves out."""
        keys = {key: self._keys[key] for key in READING_KEYS}
        return keys | own_tokenizer.digests_of_originals(self.setup.job)

    def inputs(self) -> Identity:
        return self.reading() | {key: self.contents(key) for key in (TRAIN, EVAL)}


def for_training(sources: Sources, start: Start, folder: RunFolder, ranks: Ranks) -> TrainingData:
    """On every rank. The sources are read only for a new run, or to see whether a change to them matters."""
    previous = start.previous
    if previous is None or not start.has_results:
        return TrainingData(sources.examples(), sources.inputs())
    if previous.format_1:
        # The installed transformers may make another tokenizer of the model's files than the run's did.
        tokenizer = own_tokenizer.find(folder)
        is_on_every_node = not ranks.sum([tokenizer is None])[0]
        read = sources.examples(tokenizer if is_on_every_node else None)
        examples = migrate.rebuild_examples(previous.format_1, read, start.job.output_dir)
        return TrainingData(examples, sources.inputs())

    own, inputs, digest = None, None, None
    if ranks.is_main:
        inputs = previous.inputs | _inputs_at_hand(sources, start, folder)
        try:
            own = open_examples(folder.path / EXAMPLES, sources.setup.job)
            digest = own.digest()
        except Refused as error:
            if sources.reader(TRAIN) is None:
                raise Refused(f"{error}. Pass the run's data again.") from None
            console.warn(f"{error}. They are made again from the data.")
    inputs, digest = ranks.share([inputs, digest])
    changes = differences(previous.inputs, inputs)
    if digest is None or (changes and sources.reader(TRAIN)):
        examples = sources.examples()
        if examples.digest() == (digest or previous.examples):
            return TrainingData(examples, sources.inputs())
        return TrainingData(examples, inputs, changes or {TRAIN: f"{TRAIN} has other contents"})
    copy = _on_every_node(folder.path / EXAMPLES, ranks)
    examples = own or open_examples(copy, sources.setup.job)
    return TrainingData(examples, inputs, changes, is_kept=True)


def _inputs_at_hand(sources: Sources, start: Start, folder: RunFolder) -> Identity:
    """Data that the job leaves to the run, or that is gone from where the run read it, is taken to be unchanged."""
    inputs, before = sources.reading(), stored_job(folder)
    for key in (TRAIN, EVAL):
        is_from_python = sources.from_python[key] is not None
        if key in start.left_to_run and not is_from_python:
            continue
        try:
            inputs[key] = sources.contents(key)
        except NeuronPoError as error:
            if is_from_python or before is None or dotted(before)[key] != dotted(start.job)[key]:
                raise
            console.say(f"{first_line(error)}\nThe run goes by its own examples.")
    # Without its sources, only a run that samples still has a use for the job's tokenizer.
    if TRAIN not in inputs and not start.job.reward and own_tokenizer.find(folder):
        del inputs["tokenizer"]
    return inputs


def _on_every_node(folder: Path, ranks: Ranks) -> Path:
    """The first rank's folder, or a copy of it on a node that has a disk of its own."""
    digest = None
    with suppress(OSError):
        digest = digest_files([folder / INDEX])
    expected = ranks.share(digest)
    if not ranks.sum([digest != expected])[0]:
        return folder
    copy = home() / "examples" / expected
    writes = ranks.is_local_main and digest != expected
    if writes:
        copy.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    sizes = {name: (folder / name).stat().st_size for name in names_under(folder)} if ranks.is_main else None
    for name, size in ranks.share(sizes).items():
        blocks = (
            ranks.share_bytes(_block(folder / name, at) if ranks.is_main else b"") for at in range(0, size, BLOCK_BYTES)
        )
        if writes:
            with replacing(copy / name) as scratch, scratch.open("wb") as file:
                file.writelines(blocks)
        else:
            deque(blocks, maxlen=0)
    ranks.barrier()
    return folder if digest == expected else copy


def _block(path: Path, start: int) -> bytes:
    with path.open("rb") as file:
        file.seek(start)
        return file.read(BLOCK_BYTES)


def examples_of(run: StoredRun) -> Examples:
    """Exactly what a run trained on (`train`) and held out (`eval`), whatever the overrides say. Or refused."""
    record, job = run.record, run.own_job
    if record.format_1:
        return migrate.rebuild_examples(record.format_1, _read_again(run), str(run.folder.path))
    try:
        return open_examples(run.folder.path / EXAMPLES, job)
    except Refused:
        with suppress(NeuronPoError):
            if (examples := _read_again(run)).digest() == record.examples:
                return examples
        raise


def _read_again(run: StoredRun) -> Examples:
    dataset, kept, renderer = run.own_job.dataset, run.record.kept, run.renderer()
    if dataset.train is None:
        raise Refused(f"The data of {run.folder.path} came from Python, and the run holds no copy of it.")
    job = local_inputs(run.job.model_copy(update={"dataset": dataset}), weights=False, template=renderer is None)
    renderer, model_spec = describe_model(job, kept.date, renderer)
    limits = LengthLimits.of(job, kept.max_example_tokens, model_spec.longest_sequence, model_spec.packing_mode.rows)
    return load_examples(job, renderer, limits)
