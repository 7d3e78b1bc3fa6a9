"""Put a run's model on the device, compile its graphs, and score its reference."""

from neuron_po import console
from neuron_po.data.schedule import Schedule
from neuron_po.distributed.signals import StopRequest
from neuron_po.engine.sampler import warm_up
from neuron_po.errors import Interrupted
from neuron_po.learner.device import Device
from neuron_po.learner.learner import Learner
from neuron_po.learner.open import Model
from neuron_po.runs.folder import SCORES
from neuron_po.runs.history import History
from neuron_po.runs.record import RunRecord
from neuron_po.training.loop import timing
from neuron_po.training.outputs import Outputs
from neuron_po.training.reference import ReferenceScores, read_scores, scoring_context


def load_learner(
    model: Model,
    device: Device,
    schedule: Schedule,
    record: RunRecord,
    outputs: Outputs,
    history: History,
    stop: StopRequest,
) -> tuple[Learner, ReferenceScores | None]:
    """A separate reference is loaded first, and leaves the device before the policy comes."""
    ranks, graphs = device.ranks, device.graphs

    def load(which: Model) -> Learner:
        is_loaded = device.holds(which, trains=which is model)
        stop.deferred = False
        with timing(history, "load"):
            learner = Learner.on(which, device, trains=which is model)
        if model.setup.choice.compiles and not is_loaded:
            with timing(history, "compile"):
                warm_up(learner.engine)
        stop.deferred = True
        return learner

    def may_stop() -> None:
        if ranks.sum([stop.asked])[0]:
            raise Interrupted(f"Stopped in the reference pass; the scores so far are kept. {stop.resume}")

    def score_reference(scores: ReferenceScores, learner: Learner) -> None:
        with timing(history, "reference"):
            reused = scores.compute(learner, scoring_context(learner.model, record.identity), may_stop)
        if reused:
            console.say(f"Reference scores: {reused} of {scores.count} were stored already.")
        if ranks.is_main:
            outputs.keep_reference(scores.stored)

    reference = missing = None
    if model.job.objective.needs_reference and not model.job.reward:
        reference = ReferenceScores(schedule, model.model_spec.stock_config.is_encoder_decoder)
        kept = ranks.share_array(read_scores(outputs.folder.path / SCORES) if ranks.is_main else None)
        missing = None if reference.recall(kept) else reference
    if model.reference and (missing or not graphs.hit):
        separate = load(model.reference)
        graphs.check()
        if missing:
            score_reference(missing, separate)
        missing = None
        del separate
    learner = load(model)
    with timing(history, "compile"):
        graphs.settle()
    if missing:
        score_reference(missing, learner)
    if not (examples := schedule.examples).prompts_only:
        learner.objective.prepare(examples.values[examples.train], examples.weights[examples.train])
    return learner, reference
