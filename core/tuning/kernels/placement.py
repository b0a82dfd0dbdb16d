"""Which devices a target's next job runs on.

A target has a home, where its inputs already are. Its coarse timings only choose the finalists, so
they may also use any device that would otherwise be idle. From its first precise timing on, all
that is compared runs at home.
"""

from collections import Counter
from collections.abc import Iterable, Sequence

from rocmtune.core.session.records import Device, Target
from rocmtune.core.tuning.kernels.planner import Step
from rocmtune.core.workers.executor import Devices, Executor, Lease


class Placement:
    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._homes: dict[int, Devices] = {}
        self._settled: set[int] = set()
        self._residents: Counter[Device] = Counter()

    def count_residents(self, open_targets: Iterable[Target]) -> None:
        self._residents = Counter(d for t in open_targets for d in self._homes.get(t.id, ()))

    def forget_lost_homes(self) -> None:
        for target_id, home in list(self._homes.items()):
            if home[0] not in self._executor.devices:
                del self._homes[target_id]
                self._settled.discard(target_id)

    def at_home(
        self, target: Target, step: Step, free: Sequence[Device], most_residents: int
    ) -> Lease | None:
        if home := self._homes.get(target.id):
            return self._lease(target, step, [device for device in free if device in home])
        emptiest_first = sorted(free, key=self._residents.__getitem__)
        is_wide = target.device_count > 1
        roomy = [d for d in emptiest_first if is_wide or self._residents[d] < most_residents]
        return self._lease(target, step, roomy)

    def anywhere(self, target: Target, step: Step, free: Sequence[Device]) -> Lease | None:
        is_tied = target.id in self._settled and step.stage != "coarse"
        return None if is_tied or target.device_count > 1 else self._lease(target, step, free)

    def _lease(self, target: Target, step: Step, choices: Sequence[Device]) -> Lease | None:
        lease = self._executor.lease(choices, target.device_count) if choices else None
        if lease and (target.id not in self._homes or step.stage != "coarse"):
            self._residents.subtract(self._homes.get(target.id, ()))
            self._residents.update(lease.devices)
            self._homes[target.id] = lease.devices
            if step.stage != "coarse":
                self._settled.add(target.id)
        return lease
