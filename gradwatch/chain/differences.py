"""How two chains differ."""

import difflib
from collections.abc import Sequence

from gradwatch.chain.plan import Stage


def chain_differences(before: Sequence[Stage], after: Sequence[Stage]) -> list[str]:
    """One phrase for each change from `before` to `after`. The variables hit do not count."""
    old, new = [str(stage) for stage in before], [str(stage) for stage in after]
    changes = []
    for action, i, i_end, j, j_end in difflib.SequenceMatcher(None, old, new).get_opcodes():
        removed, added = ", ".join(old[i:i_end]), ", ".join(new[j:j_end])
        if action == "replace":
            changes.append(f"{removed} became {added}")
        elif action == "delete":
            changes.append(f"{removed} was removed")
        elif action == "insert":
            changes.append(f"{added} was added")
    return changes
