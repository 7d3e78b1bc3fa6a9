"""A device whose compiler works in a private folder: filled from the cache before, and published to it after.

So whatever appears in that folder is a graph outside the manifest, and no other job's lock or failure is ever seen.
"""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from neuron_po import console
from neuron_po.backends.check import needs_check, require_no_faults, run_check
from neuron_po.backends.compilers import Compiler
from neuron_po.backends.eager import Backend
from neuron_po.backends.opening import open_backend
from neuron_po.cache import sharing
from neuron_po.cache.key import Record, key_of
from neuron_po.cache.manifest import Digest, Manifest
from neuron_po.cache.registry import Entry, Registry, record_name
from neuron_po.cache.staging import Staging
from neuron_po.distributed.ranks import Ranks
from neuron_po.errors import NeuronPoError, Refused, RunFailed
from neuron_po.files import require_writable
from neuron_po.planning.setup import Setup


class Graphs:
    """One job's view of the compile cache. Each node's first rank does the work, as nodes may share no disk."""

    def __init__(self, setup: Setup, ranks: Ranks, required: bool = False) -> None:
        self.setup, self.ranks, self.required, self.compiler = setup, ranks, required, setup.compiler
        self.record = setup.record()
        self.key = key_of(self.record) if self.record else None
        self.entry: Entry | None = None
        self.names: list[str] = []
        """The graphs that are known to be cached."""
        self.compiled, self.hit = 0, True
        self.state = "nothing is compiled on this backend"
        if self.record and self.key:
            self.registry = Registry(setup.job.cache_dir)
            self.entry = self._look_up(self.key) if ranks.is_local_main else None
            self.hit = not ranks.sum([ranks.is_local_main and self.entry is None])[0]
            self.state = f"hit, {self.key}"
            if ranks.is_local_main and self.entry is None:
                self.state = f"miss, {self.key}: {self.registry.why_missed(self.record)}"
                if required:
                    raise Refused(f"--require-cache: {self.state}. Run `neuron-po precompile` on this job first.")
            if self.entry and self.entry.manifest:
                self.names = self.entry.manifest.graphs

    def _look_up(self, key: str) -> Entry | None:
        if (entry := self.registry.find(key)) or not (remote := self.setup.job.cache_remote):
            return entry
        try:
            sharing.pull(self.registry, remote, key)
        except RunFailed as error:
            console.warn(str(error))
        return self.registry.find(key)

    def require_writable(self) -> None:
        if not self.hit and self.ranks.is_local_main:
            require_writable(self.registry.root, "cache_dir")

    @contextmanager
    def device(self, extracting: bool = False) -> Iterator[Backend]:
        """This rank's device, joined with the others and checked."""
        with self.staged(extracting):
            backend = open_backend(self.setup.job, self.setup.choice)
            backend.start(self.ranks, self.setup.layout)
            if needs_check(backend):
                faults = run_check(backend)
                # A device that only extracts graphs returns junk.
                if not extracting:
                    require_no_faults(faults, self.ranks)
            yield backend
            backend.stop()

    @contextmanager
    def staged(self, extracting: bool = False) -> Iterator[None]:
        """Point the compiler at this node's private folder."""
        if self.compiler is None:
            yield
            return
        with self._own_folder(self.compiler) if self.ranks.is_local_main else nullcontext() as own:
            self.staging = Path(self.ranks.share_in_node(own))
            with self.compiler.writing_to(self.staging, extracting, forbidden=self.required):
                try:
                    yield
                except RuntimeError as error:
                    self.check()
                    if not isinstance(error, NeuronPoError) and (failure := self.compiler.failure(self.staging)):
                        raise RunFailed(failure) from None
                    raise

    @contextmanager
    def _own_folder(self, compiler: Compiler) -> Iterator[str]:
        """On a miss it outlives a failure or a kill, so that the next try keeps the finished graphs."""
        staging = Staging(resume_key=None if self.entry else [self.registry.root, self.key])
        keep = False
        try:
            compiler.drop_unfinished(staging.path)
            if self.entry:
                self.registry.stage(self.entry, staging.path)
            yield str(staging.path)
        except BaseException:
            keep = not self.required and not set(compiler.graphs(staging.path)) <= set(self.names)
            raise
        finally:
            staging.close(keep)

    def _new(self) -> list[str]:
        found = self.compiler.graphs(self.staging) if self.compiler and self.ranks.is_local_main else []
        return [name for name in found if name not in self.names]

    def check(self) -> None:
        if self.required and (new := self._new()):
            prune = f"neuron-po cache prune {self.key} --cache-dir {shlex.quote(str(self.registry.root))}"
            raise RunFailed(
                f"--require-cache: graph {new[0]} is outside the manifest of {self.key}. Something that the key does "
                f"not hold has changed a graph: run `{prune}`, then precompile again."
            )

    def settle(self) -> None:
        """Once every rank has traced its graphs: finish compiling the new ones, and record them."""
        if self.compiler is None or self.record is None or self.key is None:
            return
        self.ranks.barrier()
        self.check()
        if new := self._new():
            if self.names:
                console.warn(
                    f"{len(new)} graph(s) outside the manifest of {self.key} were compiled, and are added to it."
                )
            # Held until the graphs are published, so that of the nodes that share a cache only one compiles.
            with self.registry.lock(self.key):
                self._publish(self.compiler, self.record, new)
        elif self.ranks.is_local_main and not self.names:
            raise RunFailed(
                f"{self.compiler.name} left no graph in its folder. Is its cache turned off? Run `neuron-po doctor`."
            )
        self.ranks.barrier()

    def _publish(self, compiler: Compiler, record: Record, new: list[str]) -> None:
        self.registry.drop_damaged(compiler.folder, new)
        self.compiled += len(set(new) - set(compiler.finished(self.registry.root)))
        compiler.finish(self.staging, self.registry.root)
        source, graphs = self.staging / compiler.folder, compiler.graphs(self.staging)
        files = {path.relative_to(source).as_posix(): Digest.of(path) for path in compiler.files(self.staging)}
        name = record_name(compiler.folder, record, self.setup.job.model)
        self.registry.publish(name, record, Manifest(graphs=graphs, files=files), source)
        self.names = graphs
