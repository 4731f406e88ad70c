"""The devices that share a search. A job has one to itself, so rivals are timed on one device."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from iree_spv.errors import DeviceError, InputError
from iree_spv.runtime import Device, open_device
from iree_spv.runtime.remote.agent import Agent
from iree_spv.runtime.remote.device import RemoteDevice, commands
from iree_spv.tuning.bench import Bench, Lost
from iree_spv.tuning.budget import Budget
from iree_spv.tuning.worker import LocalWorker

T = TypeVar("T")


class Pool(contextlib.ExitStack):
    """A device of this machine, or those of agents or of a cluster. One may be lost."""

    def open(self, device: Any, remote: Any, cluster: str | None, budget: Budget) -> None:
        # From a function and its arguments, a function that gives the result.
        self.compile: Callable[..., Callable[[], Any]] = partial
        self.notes: list[str] = []
        if isinstance(device, RemoteDevice) and remote is None:
            device, remote = device.selector, device.command
        if (remote is not None) + (cluster is not None) + isinstance(device, Device) > 1:
            raise InputError("give only one of remote, cluster and an open device")
        starts: Sequence[Callable[[], Any]]
        if cluster is not None:
            from iree_spv.tuning.cluster import join

            starts, self.compile = self.enter_context(join(cluster, device, budget))
        elif remote is not None:
            starts = [partial(Agent, it, device, False, budget.cutoff) for it in commands(remote)]
        else:
            starts = [partial(LocalWorker, open_device(device))]
        self.benches = [self.enter_context(contextlib.closing(Bench(it, budget))) for it in starts]
        if len(kinds := dict.fromkeys(it.info for it in self.benches)) > 1:
            names = "; ".join(f"{it.name} ({it.driver}, {it.target.cores} cores)" for it in kinds)
            raise DeviceError(f"the devices differ: {names}. Tune each kind by itself")
        self.target = self.benches[0].info.target
        self._threads = ThreadPoolExecutor(len(starts))

    def run(self, job: Callable[..., T], *arguments: Any) -> T:
        """On the first device, which holds the whole program. A job takes its bench first."""
        while True:
            try:
                return job(self.benches[0], *arguments)
            except Lost as error:
                self._retire(self.benches[0], error)

    def share(self, job: Callable[[Bench, Sequence[T]], None], items: Sequence[T]) -> None:
        """Deals the items to the devices. Those of one that is lost go to the others."""
        hands = {it: items[k :: len(self.benches)] for k, it in enumerate(self.benches)}
        errors = {it: self._threads.submit(job, it, own).exception for it, own in hands.items()}
        for bench, error in [(it, awaited()) for it, awaited in errors.items()]:
            if isinstance(error, Lost):
                self._retire(bench, error)
                self.share(job, hands[bench])
            elif error:
                raise error

    def _retire(self, bench: Bench, error: Lost) -> None:
        if self.benches == [bench]:
            raise error
        self.benches = [it for it in self.benches if it is not bench]
        self.notes.append(str(error))
