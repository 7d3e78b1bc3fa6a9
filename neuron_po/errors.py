"""The errors that reach a user as a short message instead of a traceback."""

import errno


class NeuronPoError(Exception):
    """A problem whose message says what to do about it."""

    exit_status = 1


class Refused(NeuronPoError, ValueError):
    """The job or its data cannot be run as given."""

    exit_status = 2


class RunFailed(NeuronPoError, RuntimeError):
    """The run started and could not finish."""


class Diverged(RunFailed):
    """A loss, a gradient or a model's output is not finite."""


class DeviceFault(RunFailed):
    """A device gave a wrong answer. The message holds no path or text of the user's."""


class Interrupted(RunFailed):
    """A signal stopped the run; the same command resumes it."""


class StoppedAtOnce(Interrupted, KeyboardInterrupt):
    """A second signal in a caller's process, which may be waiting for either kind."""


def explain(error: BaseException) -> NeuronPoError | None:
    """Turn a fault of the machine into advice. None means that the error is a bug, and deserves its traceback."""
    if isinstance(error, NeuronPoError):
        return error
    if isinstance(error, KeyboardInterrupt):
        return Interrupted("Stopped.")
    again = "then run the same command again: it resumes from the last checkpoint."
    # safetensors, gloo and the allocators have no error classes of their own, so their words must do.
    text = str(error).lower()
    code = getattr(error, "errno", None)
    if code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) or "no space left" in text or "file too large" in text:
        return RunFailed(f"The disk is full ({error}). Free some space, {again}")
    if code in (errno.EACCES, errno.EPERM, errno.EROFS):
        return RunFailed(f"A file cannot be used ({error}). Fix its permissions, {again}")
    if isinstance(error, MemoryError) or any(
        words in text for words in ("out of memory", "can't allocate memory", "resource_exhausted", "bad_alloc")
    ):
        return RunFailed(
            "Out of memory. Set train.gradient_checkpointing=true, a smaller shape or a larger "
            f"tensor_parallel_size, {again}"
        )
    if "failed to load the backend extension" in text:
        return RunFailed(f"torch cannot be imported: {first_line(error.__cause__ or error)}. Run `neuron-po doctor`.")
    if any(words in text for words in ("connection closed by peer", "connection reset by peer")):
        return RunFailed(f"Another rank died: its node was lost, or ran out of memory. Check, {again}")
    return None


def first_line(error: BaseException) -> str:
    """What a library's error says, without its pages of advice."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:300]


def hub_problem(error: BaseException) -> str:
    """Why a request to the Hub failed, and the remedy. Libraries wrap the Hub's error, so its causes are read too."""
    from huggingface_hub import errors as hub

    log_in = "log in with `hf auth login` or set HF_TOKEN"
    cause: BaseException | None = error
    is_offline = False
    while cause is not None:
        if isinstance(cause, hub.GatedRepoError):
            return f"the repository is gated. Accept its licence on its page on the Hub, then {log_in}."
        if isinstance(cause, hub.RepositoryNotFoundError | hub.HFValidationError):
            return f"there is no such folder here, and no such repository on the Hub. If it is private, {log_in}."
        if getattr(getattr(cause, "response", None), "status_code", None) in (401, 403):
            return f"the Hub denies access. With a token that has the right, {log_in}."
        is_offline |= isinstance(cause, hub.LocalEntryNotFoundError)
        cause = cause.__cause__
    if is_offline:
        return "it is not in the local cache, and the Hub cannot be reached. Check the network and HF_HUB_OFFLINE."
    return first_line(error)
