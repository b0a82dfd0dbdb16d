"""Chooses the devices that each target's jobs run on."""

from collections import Counter
from collections.abc import Iterable, Sequence

from rocmtune.core.session.records import Device, Target
from rocmtune.core.session.settings import Settings
from rocmtune.core.tuning.kernels.planner import TimingStep
from rocmtune.core.workers.executor import Devices, Executor, Lease


class Placement:
    """A placement chooses the devices that a target's next job runs on.

    A target has a home, where its inputs already are. Its coarse timings only choose the finalists,
    so they may also use any device that would otherwise be idle. From its first precise timing on,
    all that is compared runs at home.
    """

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._homes: dict[int, Devices] = {}
        self._settled: set[int] = set()
        self._residents: Counter[Device] = Counter()

    def count_residents(self, active_targets: Iterable[Target]) -> None:
        self._residents = Counter(d for t in active_targets for d in self._homes.get(t.id, ()))

    def forget_lost_homes(self) -> None:
        for target_id, home in list(self._homes.items()):
            if home[0] not in self._executor.devices:
                del self._homes[target_id]
                self._settled.discard(target_id)

    def at_home(
        self, target: Target, step: TimingStep, free: Sequence[Device], most_residents: int
    ) -> Lease | None:
        """Leases a target's home if it is free. A target with none gets the emptiest devices."""
        if home := self._homes.get(target.id):
            return self._lease(target, step, [device for device in free if device in home])
        emptiest_first = sorted(free, key=self._residents.__getitem__)
        is_wide = target.device_count > 1
        roomy = [d for d in emptiest_first if is_wide or self._residents[d] < most_residents]
        return self._lease(target, step, roomy)

    def anywhere(self, target: Target, step: TimingStep, free: Sequence[Device]) -> Lease | None:
        """Leases any free device, unless the step must run at home."""
        is_tied = target.id in self._settled and step.stage != "coarse"
        return None if is_tied or target.device_count > 1 else self._lease(target, step, free)

    def may_need(self, target: Target, device: Device) -> bool:
        """Returns whether a device is in a target's home, or could become that."""
        return device in self._homes.get(target.id, (device,))

    def next_turn(
        self, target: Target, step: TimingStep, device: Device, settings: Settings
    ) -> Lease | None:
        """Leases the turn after a busy device's job, if that device is the target's whole home."""
        if self._homes.get(target.id) != (device,):
            return None
        return self._move_in(target, step, self._executor.lease_next_turn(device, settings))

    def _lease(self, target: Target, step: TimingStep, choices: Sequence[Device]) -> Lease | None:
        lease = self._executor.lease(choices, target.device_count) if choices else None
        return self._move_in(target, step, lease)

    def _move_in(self, target: Target, step: TimingStep, lease: Lease | None) -> Lease | None:
        """Makes a lease's devices the target's home, unless a coarse step only borrows them."""
        if lease and (target.id not in self._homes or step.stage != "coarse"):
            self._residents.subtract(self._homes.get(target.id, ()))
            self._residents.update(lease.devices)
            self._homes[target.id] = lease.devices
            if step.stage != "coarse":
                self._settled.add(target.id)
        return lease
