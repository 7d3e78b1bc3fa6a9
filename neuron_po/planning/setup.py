"""All that follows from a job without its data or weights: backend, tokenizer, model, layout and cache key."""

from dataclasses import dataclass, replace
from datetime import date
from typing import Any

from neuron_po.backends.compilers import Compiler
from neuron_po.backends.opening import compiler_for
from neuron_po.backends.selection import choose_backend
from neuron_po.cache.key import Record
from neuron_po.data.cutting import LengthLimits
from neuron_po.data.examples import Examples, load_examples
from neuron_po.data.pack.format import BatchFormat
from neuron_po.data.tokenize.renderer import Renderer, load_renderer
from neuron_po.distributed.mesh import Layout
from neuron_po.engine.loss import traced_loss
from neuron_po.engine.spec import EngineSpec
from neuron_po.errors import Refused
from neuron_po.job import Job
from neuron_po.model.describe.config import load_config
from neuron_po.model.describe.model_spec import ModelSpec
from neuron_po.model.describe.peft_files import adapter_folder, tokenizer_source
from neuron_po.model.probe.operators import lacking_on_neuron
from neuron_po.model.probe.probe import with_packing_mode
from neuron_po.planning.layout import choose_layout
from neuron_po.planning.placement import Placement
from neuron_po.planning.shapes import Needs, with_room


@dataclass
class RunConstants:
    """What a run settled when it began, and holds to when it resumes."""

    date: str
    precision: str
    max_example_tokens: int
    """What one batch held, prompt and all answers. A job that cuts to its shape keeps cutting to this."""


@dataclass
class Setup(Placement):
    renderer: Renderer
    compiler: Compiler | None
    kept: RunConstants
    is_of_a_run: bool
    """Whether the run has begun, and so passed the checks of its day."""

    @property
    def router_coefficient(self) -> float:
        return _router_coefficient(self.job, self.model_spec)

    @property
    def limits(self) -> LengthLimits:
        return LengthLimits.of(
            self.job, self.kept.max_example_tokens, self.model_spec.longest_sequence, self.format.kind
        )

    def spec(self, model_spec: ModelSpec, trains: bool) -> EngineSpec:
        """`model_spec` is the policy's or the reference's."""
        job = self.job
        return EngineSpec(
            model_spec=model_spec,
            choice=self.choice,
            layout=self.layout,
            format=self.format_of(model_spec),
            loss=traced_loss(job.type, job.objective),
            trains=trains,
            gradient_checkpointing=job.train.gradient_checkpointing,
            model_dropout=not job.train.disable_dropout,
            balances_routers=model_spec is self.model_spec and self.router_coefficient > 0,
            replay=job.replays and self.choice.name == "xla",
            decoding=self.decoding if model_spec is self.model_spec else None,
        )

    def require_neurons_operators(self) -> None:
        """Before anything is compiled for a chip."""
        for model in self.models:
            if self.choice.chip and self.choice.compiles and (lacking := lacking_on_neuron(model)):
                raise model.refusal(f"Neuron lacks its {', '.join(lacking)}, so it runs only on cpu and cuda")

    def load_examples(self, train: Any = None, evaluation: Any = None) -> Examples:
        return load_examples(self.job, self.renderer, self.limits, train, evaluation)

    def with_room_for(self, examples: Examples) -> "Setup":
        """Where shapes may change, with a format that holds every example. Otherwise as it is, or refused."""
        return with_room(self, examples.longest_row(), examples.most_answers, Needs.of(self, examples).scored)

    def record(self) -> Record | None:
        """What the cache key is a hash of; None where nothing is compiled."""
        if self.compiler is None:
            return None
        neuron = self.compiler.identity() | self.spec(self.model_spec, trains=True).record() | {"reference": None}
        if self.reference:
            neuron["reference"] = self.reference.public_config() | self.spec(self.reference, False).adapter_record()
        return self.model_spec.public_config() | {"neuron": neuron}


def prepare(
    job: Job,
    kept: RunConstants | None = None,
    planning: bool = False,
    renderer: Renderer | None = None,
    layout: Layout | None = None,
    model_spec: ModelSpec | None = None,
) -> Setup:
    """A `layout` is taken as given, whether or not the job fits it. So is a `model_spec`, with its `renderer`."""
    choice = choose_backend(job, planning)
    if kept and job.precision == "auto":
        choice = replace(choice, precision=kept.precision)
    today = kept.date if kept else date.today().isoformat()
    if renderer is None or model_spec is None:
        renderer, model_spec = describe_model(job, today, renderer)
    reference = _describe_reference(job, renderer) if job.reference else None
    if reference and reference.stock_config.is_encoder_decoder != model_spec.stock_config.is_encoder_decoder:
        raise Refused("reference: only one of it and the model has an encoder, so their scores cannot be compared.")
    format = batch_format(job, model_spec)
    constants, compiler = (
        kept or RunConstants(today, choice.precision, format.example_tokens),
        compiler_for(job, choice),
    )
    setup = Setup(job, choice, model_spec, reference, format, Layout(), renderer, compiler, constants, kept is not None)
    if format.context_rows > 1 and setup.cannot_chain_rows:
        setup = setup.with_rows(format.context_rows * format.tokens, format.example_tokens)
    setup.layout = layout or choose_layout(setup)
    setup.require_neurons_operators()
    return setup


def batch_format(job: Job, model_spec: ModelSpec) -> BatchFormat:
    rows, tokens = job.shape
    if job.scored_tokens and (model_spec.reward or model_spec.packing_mode.rows != "trees"):
        raise Refused("scored_tokens: only a language model whose rows are packed can use it; remove it.")
    return BatchFormat(
        rows,
        tokens,
        answers=job.answers,
        context_rows=(job.context or tokens) // tokens,
        kind=model_spec.packing_mode.rows,
        reads_last_token=model_spec.reward,
        keeps_last_token=_router_coefficient(job, model_spec) > 0,
        scored_tokens=job.scored_tokens,
    )


def _router_coefficient(job: Job, model_spec: ModelSpec) -> float:
    given, own = job.loss.router_aux_loss_coef, model_spec.router_aux_loss_coef
    if given and own is None:
        raise Refused(
            f"loss.router_aux_loss_coef: a {model_spec.config.model_type} model has no load-balancing loss; remove it."
        )
    # As in TRL, a reward model has none unless it is asked for.
    return given if given is not None else own if own and not model_spec.reward else 0.0


def describe_model(job: Job, today: str, renderer: Renderer | None = None) -> tuple[Renderer, ModelSpec]:
    config = load_config(job.model)
    adapter = adapter_folder(job.adapter) if job.adapter else None
    renderer = renderer or load_renderer(job, tokenizer_source(job.model, adapter), today)
    renderer = renderer.for_model(job, config)
    reward = job.objective.is_reward_model
    model_spec = ModelSpec(job.model, config, adapter, job.lora, renderer, reward, job.quantization, job.ignore_files)
    return renderer, with_packing_mode(model_spec)


def _describe_reference(job: Job, renderer: Renderer) -> ModelSpec:
    assert job.reference is not None
    model = job.reference.model or job.model
    config = load_config(model)
    adapter = adapter_folder(job.reference.adapter) if job.reference.adapter else None
    its_own = load_renderer(
        Job(type=job.type, model=model), tokenizer_source(model, adapter), renderer.date
    ).tokenizer.get_vocab()
    ours = renderer.tokenizer.get_vocab()
    lacking = sorted(number for token, number in ours.items() if token not in its_own)
    clashes = any(its_own.get(token, number) != number for token, number in ours.items())
    if clashes or not set(lacking) <= set(renderer.tokenizer.added_tokens_decoder) - set(its_own.values()):
        raise Refused(
            f"reference: {model} has another vocabulary than {job.model}, so their scores cannot be compared."
        )
    tokens = replace(renderer, added=lacking, trained=lacking)
    return with_packing_mode(ModelSpec(model, config, adapter, None, tokens, False, job.quantization, job.ignore_files))
