"""A reward function, called as TRL's GRPOTrainer calls it."""

import copy
import importlib
import inspect
import json
import math
import os
import re
import statistics
import sys
import time
import traceback
import types
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from neuron_po.errors import Refused
from neuron_po.files import digest_files, digest_json
from neuron_po.job.on_policy import FUNCTION_IN_FILE, PYTHON_PREFIX, RewardSource, function_name
from neuron_po.rewards.base import Record, RewardFailed, Scores, as_completion, by_record
from neuron_po.rewards.consent import note_asked_for
from neuron_po.rewards.time_limit import TimedOut, call_within

if TYPE_CHECKING:
    from neuron_po.distributed.ranks import Ranks

Bridge = Callable[[int, dict[str, Any]], dict[str, Any]]
"""Asks the function at a place in the list of sources. It takes and returns JSON, so a rank can call its parent."""

SEARCH_SECONDS = 60
"""The most time spent on finding the record that a function failed on."""
_NOT_COLUMNS = {"prompt", "completion", "completion_ids", "responses", "token_ids", "finish_reasons", "logprobs"}
_ALWAYS_GIVEN = {"prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra"}


class FunctionScorer:
    """The first rank calls the function and tells the others, so they agree even if it draws random numbers."""

    is_function = True

    def __init__(
        self, source: RewardSource, place: int, ranks: "Ranks", bridge: Bridge | None, columns: Collection[str] | None
    ) -> None:
        self.ranks, self.place, self.bridge = ranks, place, bridge
        self.columns = None if columns is None else sorted(columns)
        self.caller: _Caller | None = None
        about = ranks.share(self._open(source) if ranks.is_main else None)
        if "error" in about:
            raise Refused(f"reward: {about['error']}.")
        self.name: str = about["name"]
        self.identity = about["identity"]

    def _open(self, source: RewardSource) -> dict[str, Any]:
        named = source.source
        if callable(named):
            self.caller = _Caller(named, source.timeout)
        elif not named.startswith(PYTHON_PREFIX):
            try:
                self.caller = _Caller(_imported(named), source.timeout)
            except _Fault as fault:
                return {"error": str(fault)}
            note_asked_for(named)
        elif self.bridge is None:
            return {"error": f"{named.removeprefix(PYTHON_PREFIX)} was given as a Python function. Pass it again"}
        return self._ask({"columns": self.columns})

    def _ask(self, request: dict[str, Any]) -> dict[str, Any]:
        if self.caller:
            return self.caller.answer(request)
        assert self.bridge
        return self.bridge(self.place, _as_json(request))

    def score(self, records: list[Record], where: list[str], state: dict[str, Any]) -> Scores:
        request = {"records": records, "where": where, "state": state, "columns": self.columns}
        reply = self.ranks.share(self._ask(request) if self.ranks.is_main else None)
        if "error" in reply:
            raise RewardFailed(f"The reward function {self.name} {reply['error']}.")
        return Scores(**reply)


def python_bridge(sources: Sequence[RewardSource] | None) -> Bridge | None:
    """What ranks in other processes need to call the Python functions among `sources`. None if there are none."""
    callers = {
        place: _Caller(entry.source, entry.timeout)
        for place, entry in enumerate(sources or ())
        if callable(entry.source)
    }
    return (lambda place, request: callers[place].answer(request)) if callers else None


class _Fault(Exception):
    def __init__(self, text: str, record: int | None = None, remedy: str = "") -> None:
        super().__init__(text)
        self.record, self.remedy = record, remedy


class _Caller:
    def __init__(self, function: Callable[..., Any], timeout: float) -> None:
        self.function, self.timeout = function, timeout
        try:
            self.parameters = list(inspect.signature(function).parameters.values())
        except ValueError:  # It is written in C.
            self.parameters = [inspect.Parameter("kwargs", inspect.Parameter.VAR_KEYWORD)]

    def answer(self, request: dict[str, Any]) -> dict[str, Any]:
        """A request with no records asks what the function is."""
        if "records" not in request:
            return self._describe(request["columns"])
        records, where = request["records"], request["where"]
        columns = request["columns"] or sorted({name for record in records for name in record})
        try:
            return _as_json(asdict(self._call(records, columns, request["state"], self.timeout)))
        except _Fault as fault:
            place = (
                fault.record if fault.record is not None else self._culprit(fault, records, columns, request["state"])
            )
            found = f"the records from {where[0]} to {where[-1]}" if place is None else where[place]
            return {"error": f"failed on {found}: it {fault}{fault.remedy}"}

    def _describe(self, columns: list[str] | None) -> dict[str, Any]:
        name = function_name(self.function)
        offered = _ALWAYS_GIVEN | (set(columns or ()) - _NOT_COLUMNS)
        for one in self.parameters:
            is_required = one.default is one.empty and one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)
            if is_required and columns is not None and one.name not in offered:
                given = ", ".join(["prompts", "completions", "completion_ids", *sorted(offered - _ALWAYS_GIVEN)])
                return {
                    "error": f"{name} needs the argument {one.name}, and the data has no such column. It gets {given}"
                }
        return {"name": name, "identity": [name, _digest_of_code(self.function)]}

    def _culprit(self, fault: _Fault, records: list[Record], columns: list[str], state: dict[str, Any]) -> int | None:
        """The first record that the function fails on alone, in the same way."""
        if len(records) == 1:
            return 0
        allowed = min(self.timeout, SEARCH_SECONDS)
        deadline = time.monotonic() + allowed
        for place, record in enumerate(records):
            if time.monotonic() > deadline:
                break
            try:
                self._call([record], columns, state, allowed)
            except _Fault as again:
                if re.sub(r"[\d.]", "", str(again)) == re.sub(r"[\d.]", "", str(fault)):
                    return place
        return None

    def _call(self, records: list[Record], columns: list[str], state: dict[str, Any], seconds: float) -> Scores:
        from transformers import TrainerState

        logged: dict[str, list[float]] = defaultdict(list)
        extras: dict[str, list[Any]] = defaultdict(list)
        arguments: dict[str, Any] = _arguments(records, columns) | {
            "trainer_state": TrainerState(**state),
            "log_metric": lambda name, value: logged[str(name)].append(float(value)),
            "log_extra": lambda column, values: extras[str(column)].extend(values),
        }
        count, lacks_ids = len(arguments["prompts"]), arguments["completion_ids"] is None
        if not any(one.kind is one.VAR_KEYWORD for one in self.parameters):
            arguments = {one.name: arguments[one.name] for one in self.parameters if one.name in arguments}

        def rewards() -> Any:
            result = self.function(**arguments)
            return list(result) if isinstance(result, types.GeneratorType) else result

        try:
            values = _checked(call_within(seconds, rewards), records, count)
        except _Fault:
            raise
        except TimedOut:
            remedy = ". If it needs longer, give the reward as {source: ..., timeout: SECONDS}"
            raise _Fault(f"did not return within {seconds:g} seconds", remedy=remedy) from None
        except (Exception, SystemExit) as error:  # the user's code can fail in any way
            needs_ids = lacks_ids and "NoneType" in str(error) and "completion_ids" in (p.name for p in self.parameters)
            remedy = ". Its completion_ids are None unless `generate --logprobs` wrote the answers" if needs_ids else ""
            raise _Fault(f"raised {_described(error)}", remedy=remedy) from None

        metrics = {name: statistics.fmean(numbers) for name, numbers in logged.items()}
        for column, items in extras.items():
            if len(items) != count:
                raise _Fault(f"gave log_extra {len(items)} values of {column} for {count} answers")
        split = {column: by_record(items, records) for column, items in extras.items()}
        return Scores(
            values,
            {name: value for name, value in metrics.items() if math.isfinite(value)},
            [{column: lists[place] for column, lists in split.items()} for place in range(len(records))],
        )


def _arguments(records: list[Record], columns: list[str]) -> dict[str, Any]:
    """Each is a list with an item for each answer. They are copies, so a function cannot change the data."""
    answers = [(record, answer) for record in records for answer in record["responses"]]
    has_ids = all(record.get("token_ids") is not None for record in records)
    lists = {name: [record.get(name) for record, _ in answers] for name in columns if name not in _NOT_COLUMNS}
    lists["prompts"] = [record["prompt"] for record, _ in answers]
    lists["completions"] = [as_completion(record["prompt"], answer) for record, answer in answers]
    copies = {name: [copy.deepcopy(item) for item in items] for name, items in lists.items()}
    ids = [list(ids) for record in records for ids in record["token_ids"]] if has_ids else None
    return copies | {"completion_ids": ids}


def _checked(result: Any, records: list[Record], count: int) -> list[list[float | None]]:
    result = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(result, list | tuple):
        raise _Fault(f"returned {result!r:.60}, and must return a list with a number or None for each answer")
    if len(result) != count:
        raise _Fault(f"returned {len(result)} rewards for {count} answers")
    return [
        [_number(value, place) for value in values] for place, values in enumerate(by_record(list(result), records))
    ]


def _number(value: Any, record: int) -> float | None:
    if value is None:
        return None
    if not hasattr(value, "__float__") or not math.isfinite(value):
        raise _Fault(f"returned {value!r:.60}, and a reward must be a finite number, or None for no score", record)
    return float(value)


def _imported(source: str) -> Callable[..., Any]:
    """`source` is file.py:name or package.module:name. This runs the user's code."""
    holder, _, name = source.rpartition(":")
    is_file = FUNCTION_IN_FILE.fullmatch(source)
    if is_file and not os.path.isfile(holder):
        raise _Fault(f"there is no file {holder}")
    # A file finds its neighbours, as a script would. TRL looks for a module in the working directory too.
    if (folder := os.path.dirname(holder) if is_file else os.getcwd()) not in sys.path:
        sys.path.append(folder)
    try:
        module = _run_file(holder) if is_file else importlib.import_module(holder)
    except (Exception, SystemExit) as error:  # the user's code can fail in any way
        raise _Fault(f"{holder} cannot be imported: {_described(error)}") from None
    if not callable(function := getattr(module, name, None)):
        raise _Fault(f"{holder} has no function {name}")
    return function


def _run_file(path: str) -> types.ModuleType:
    module = types.ModuleType(f"neuron_po_reward_{digest_json(path)}")
    module.__file__ = path
    sys.modules[module.__name__] = module
    # From the source: cached bytecode would hide an edit made within the same second.
    exec(compile(Path(path).read_bytes(), path, "exec"), vars(module))
    return module


def _digest_of_code(function: Any) -> str | None:
    """Of the file that it was imported from. A function that a script passes has none: the script holds much else."""
    module = sys.modules.get(getattr(getattr(function, "func", function), "__module__", ""))
    is_from_file = module and module.__name__.startswith("neuron_po_reward_")
    return digest_files([Path(str(module.__file__))]) if module and is_from_file else None


def _described(error: BaseException) -> str:
    ours = (os.path.dirname(__file__), os.path.dirname(os.__file__), "<frozen")
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(ours)]
    where = f" ({Path(frames[0].filename).name}, line {frames[0].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{where}"


def _as_json(value: Any) -> Any:
    return json.loads(json.dumps(value, default=lambda item: item.tolist() if hasattr(item, "tolist") else str(item)))
