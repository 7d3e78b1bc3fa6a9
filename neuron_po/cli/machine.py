"""The commands about a machine: its price, its state and its compile cache."""

import os
from typing import Annotated, Any

import typer

import neuron_po
from neuron_po import console
from neuron_po.cli import cloud
from neuron_po.cli.common import SETTINGS, CacheDir, JobArgument, Json, Overrides, print_text, printed_json
from neuron_po.errors import Refused
from neuron_po.job import load_job
from neuron_po.reports import estimate_view, tables

app = typer.Typer()
cache = typer.Typer(help="Inspect, repair and share the compile cache.", **SETTINGS)
app.add_typer(cloud.app)
app.add_typer(cache, name="cache")

Remote = Annotated[
    str, typer.Argument(help="A folder, s3://bucket/prefix, hf://owner/repo, or a job with cache_remote.")
]
Key = Annotated[str, typer.Option(help="Only the record whose key starts with this.")]


@app.command()
def estimate(
    job: JobArgument,
    overrides: Overrides = None,
    examples: Annotated[int | None, typer.Option(metavar="N", help="In place of the data: its examples.")] = None,
    prompt_tokens: Annotated[int | None, typer.Option(metavar="P", help="The tokens in a prompt.")] = None,
    answer_tokens: Annotated[int | None, typer.Option(metavar="A", help="The tokens in each answer.")] = None,
    eval_examples: Annotated[int | None, typer.Option(metavar="N", help="The examples in dataset.eval.")] = None,
    price: Annotated[
        list[str] | None, typer.Option(metavar="[INSTANCE=]DOLLARS", help="An hour's price. May be repeated.")
    ] = None,
    calibrate: Annotated[str | None, typer.Option(metavar="RUN", help="Take the rate from this run.")] = None,
    vary: Annotated[list[str] | None, typer.Option(metavar="KEY=A,B,C", help="Price this sweep.")] = None,
    halving: Annotated[bool, typer.Option(help="The sweep stops its worse trials early.")] = True,
    as_json: Json = False,
) -> None:
    """Estimate the hours and dollars on each instance. Needs no weights and no device."""
    result = neuron_po.estimate(
        job,
        overrides=overrides or (),
        examples=examples,
        prompt_tokens=prompt_tokens,
        answer_tokens=answer_tokens,
        eval_examples=eval_examples,
        price=_prices(price or []),
        calibrate=calibrate,
        vary=vary or (),
        halving=halving,
    )
    if not printed_json(result, as_json):
        estimate_view.print_estimate(result)


def _prices(texts: list[str]) -> dict[str, float] | float:
    prices = {}
    for text in texts:
        instance, _, dollars = text.rpartition("=")
        try:
            prices[instance.strip().lower()] = float(dollars.strip().removeprefix("$"))
        except ValueError:
            raise Refused(f"--price: {text!r} is not a price. Write it as trn1.2xlarge=1.34.") from None
    if "" in prices and texts[1:]:
        raise Refused("--price: with several prices, name each one's instance, as trn1.2xlarge=1.34.")
    return prices.get("", prices)


@app.command()
def doctor(
    self_test: Annotated[
        bool, typer.Option("--self-test", help="Run tiny jobs on the device, and compare them with the CPU.")
    ] = False,
    quick: Annotated[bool, typer.Option("--quick", help="Self-test only one job, on each layout of ranks.")] = False,
    report: Annotated[
        str | None, typer.Option(metavar="FILE", help="The self-test's results. Default: neuron-po-self-test.json.")
    ] = None,
    backend: Annotated[str, typer.Option(help="The backend for --self-test.")] = "auto",
    cache_dir: CacheDir = None,
    as_json: Json = False,
) -> None:
    """Check this machine's devices, packages, variables and disks."""
    result = neuron_po.doctor(self_test=self_test, backend=backend, cache_dir=cache_dir, quick=quick, report=report)
    if not printed_json(result, as_json):
        lines = [
            f"{one['check']:<20} {one['found']}" + f"\n  PROBLEM: {one['remedy']}" * bool(one["remedy"])
            for one in result["checks"]
        ]
        lines += [
            f"{'passed' if one['passed'] else 'FAILED'}  {one['case']}: {one['found']}" for one in result["self_test"]
        ]
        if result["report"]:
            lines.append(f"Please send us {result['report']}. It holds versions, results and timings only.")
        print_text("\n".join(lines))
    raise typer.Exit(not all(case["passed"] for case in result["self_test"]))


@cache.command("list")
def cache_list(cache_dir: CacheDir = None, as_json: Json = False) -> None:
    """List the records, optimum-neuron's too."""
    result = neuron_po.cache_list(cache_dir)
    if not printed_json(result, as_json):
        print_text(f"{len(result['records'])} record(s) in {result['root']}")
        if result["records"]:
            tables.print_records(result["records"])


@cache.command("show")
def cache_show(
    key: Annotated[str, typer.Argument(help="A key, or its start.")], cache_dir: CacheDir = None, as_json: Json = False
) -> None:
    """Show one record and its graphs."""
    result = neuron_po.cache_show(key, cache_dir)
    if not printed_json(result, as_json):
        tables.print_records([result])
        graphs = [("graph", name) for name in (result["manifest"] or {}).get("graphs", ())]
        tables.print_table(("Field", "Value"), [*(result["record"].get("neuron") or {}).items(), *graphs])


@cache.command("verify")
def cache_verify(
    repair: Annotated[bool, typer.Option("--repair", help="Remove what is damaged, so that it is made again.")] = False,
    cache_dir: CacheDir = None,
    as_json: Json = False,
) -> None:
    """Find missing, cut-off or altered files, cached failures and stale locks."""
    result = neuron_po.cache_verify(cache_dir, repair=repair)
    if not printed_json(result, as_json):
        for problem in result["problems"]:
            print_text(f"{problem['problem']:<15}{problem['path']}")
        outcome = " Repaired; precompile or pull again." if repair else " Add --repair to remove them."
        print_text(
            f"{result['records']} record(s), {len(result['problems'])} problem(s)." + outcome * bool(result["problems"])
        )
    raise typer.Exit(bool(result["problems"]) and not repair)


@cache.command("prune")
def cache_prune(
    keys: Annotated[list[str] | None, typer.Argument(help="Records to remove.")] = None,
    older_than: Annotated[
        float | None, typer.Option(min=0, metavar="DAYS", help="Remove records unused for so long.")
    ] = None,
    keep: Annotated[int | None, typer.Option(min=0, metavar="N", help="Keep only the N most recently used.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
    cache_dir: CacheDir = None,
    as_json: Json = False,
) -> None:
    """Remove incomplete records, those that you select, and the graphs that only they need."""
    result = neuron_po.cache_prune(cache_dir, keys=keys or (), older_than=older_than, keep=keep, dry_run=dry_run)
    if not printed_json(result, as_json):
        verb = "Would remove" if dry_run else "Removed"
        print_text(
            "\n".join(
                [f"{verb} {len(result['removed'])} record(s) and {console.size(result['bytes'])}.", *result["removed"]]
            )
        )


def _transfer(function: Any, verb: str, remote: str, cache_dir: str | None, key: str, as_json: bool) -> None:
    if os.path.isfile(remote):
        job = load_job(remote)
        if job.cache_remote is None:
            raise typer.BadParameter(f"{remote} has no cache_remote.")
        remote, cache_dir = job.cache_remote, cache_dir or job.cache_dir
    result = function(remote, cache_dir, key=key)
    if not printed_json(result, as_json):
        print_text(f"{verb} {len(result['keys'])} record(s): {result['files']} files, {console.size(result['bytes'])}.")


@cache.command("push")
def cache_push(remote: Remote, key: Key = "", cache_dir: CacheDir = None, as_json: Json = False) -> None:
    """Send complete records that the remote lacks."""
    _transfer(neuron_po.cache_push, "Pushed", remote, cache_dir, key, as_json)


@cache.command("pull")
def cache_pull(remote: Remote, key: Key = "", cache_dir: CacheDir = None, as_json: Json = False) -> None:
    """Fetch the records that this cache lacks."""
    _transfer(neuron_po.cache_pull, "Pulled", remote, cache_dir, key, as_json)
