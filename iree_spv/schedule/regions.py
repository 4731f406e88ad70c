"""What a schedule of the root means for the other stages of its dispatch."""

from __future__ import annotations

from iree_spv.flow.dispatch import Dispatch
from iree_spv.schedule.nest import Nest


def holds_stages(dispatch: Dispatch, nest: Nest) -> bool:
    """Whether a workgroup has all that the other passes need, and none would store twice.

    If not, the schedule is still legal, and the planner takes the dispatch apart.
    """
    shared = {loop.name for loop in dispatch.shared_loops}
    others = [it for it in dispatch.passes if not it.has_root_of(dispatch)]
    # Passes that only prepare something for the root can be done again in each workgroup.
    can_repeat = not any(
        it.root in dispatch.later or not all(dispatch.is_local(w.slot) for w in it.writes)
        for it in others
    )
    for axis in nest.parallel:
        kinds = {loop.name in shared for loop in axis.loops if loop.iterates}
        if len(kinds) > 1 or (kinds == {False} and axis.step != 1 and not can_repeat):
            return False
    return True
