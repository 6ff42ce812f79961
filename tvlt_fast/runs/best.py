"""Which checkpoint validates best, and which checkpoints are kept.

Scores are compared only if they are of the same rows. When files come and go, `best` follows the rows on which the
most scoring has been done, so one validation that missed some files cannot take it over.
"""

import collections
import contextlib
import dataclasses
import logging
import math
import os
from pathlib import Path
from typing import Any

from .. import files
from ..models.weights import storage
from . import checkpoints

BEST_LINK = "best"
KEPT_RIVALS = 2  # the best is kept on the leading rows, and on those that may yet overtake them

logger = logging.getLogger("tvlt_fast")
States = dict[Path, dict[str, Any]]  # each checkpoint's state.json, oldest first


@dataclasses.dataclass(frozen=True)
class Score:
    """One validation. These fields join its checkpoint's state.json."""

    validation_loss: float
    validation_metric: float | None  # the task's own, of which more is better
    validation_set: int  # how often the data's validation rows have changed
    validation_key: str  # equal for two scores of one set only if they can be compared
    validation_rows: int  # that were scored


@dataclasses.dataclass(frozen=True)
class Standing:
    best: Path | None = None
    validations_since: int = 0  # those after it, on the same rows
    key: str = ""  # of those rows


def record_score(run: Path, checkpoint: Path, score: Score) -> None:
    """Store the score, with a tally of the validations on each key so far. One that is not finite is not stored."""
    if math.isfinite(score.validation_loss):
        earlier = _scored_states(run).get(score.validation_set, {})
        tally = {state.get("validation_key", ""): _tally(earlier, state) for state in earlier.values()}
        tally[score.validation_key] = tally.get(score.validation_key, 0) + 1
        fields = files.json_safe(dataclasses.asdict(score)) | {"validation_tally": tally}
        checkpoints.write_state(checkpoint, checkpoints.read_state(checkpoint) | fields)


def read_standing(run: Path, validation_set: int) -> Standing:
    states = _scored_states(run).get(validation_set)
    if not states:
        return Standing()
    best = _best_on_each_key(states)[0]
    since = _tally(states, states[best]) - _tally({best: states[best]}, states[best])
    return Standing(best, since, states[best].get("validation_key", ""))


def prune(run: Path, keep: int) -> None:
    """Keep the latest few checkpoints and each validation set's best, and link `best` to that of the current set."""
    by_set = [_best_on_each_key(states)[:KEPT_RIVALS] for _, states in sorted(_scored_states(run).items())]
    if by_set:
        _link_best(run, by_set[-1][0])
    for folder in storage.checkpoints_of(run)[:-keep]:
        if not any(folder in bests for bests in by_set):
            checkpoints.remove(folder)


def _scored_states(run: Path) -> dict[int, States]:
    """Group the checkpoints that have a score by their validation set."""
    by_set: dict[int, States] = collections.defaultdict(dict)
    for folder, state in checkpoints.readable_states(run).items():
        loss = state.get("validation_loss")
        if loss is not None and math.isfinite(loss):
            by_set[state.get("validation_set", 0)][folder] = state
    return by_set


def _tally(states: States, of: dict[str, Any]) -> int:
    """Count the validations on the same rows as `of`, up to the last of `states`."""
    latest = next(reversed(states.values()))
    return latest.get("validation_tally", {}).get(of.get("validation_key", ""), 0)


def _best_on_each_key(states: States) -> list[Path]:
    """The key on which the most rows have been scored, over all its validations, comes first."""
    by_key: dict[str, States] = collections.defaultdict(dict)
    for folder, state in states.items():
        by_key[state.get("validation_key", "")][folder] = state

    def rows_scored(same_key: States) -> int:
        return max(_tally(states, state) * state.get("validation_rows", 0) for state in same_key.values())

    return [_best_of(same_key) for same_key in sorted(by_key.values(), key=rows_scored, reverse=True)]


def _best_of(states: States) -> Path:
    """Rank by the task's metric if all have it, which those from before it was stored do not; then by the loss."""
    all_have_metric = all(state.get("validation_metric") is not None for state in states.values())

    def rank(folder: Path) -> tuple[float, float]:
        state = states[folder]
        return -state["validation_metric"] if all_have_metric else 0.0, state["validation_loss"]

    return min(states, key=rank)


def _link_best(run: Path, best: Path) -> None:
    name = run / BEST_LINK
    is_ours = name.is_symlink() and name.readlink().parent == Path(storage.CHECKPOINTS)
    if is_ours or not os.path.lexists(name):
        link = run / f".{BEST_LINK}{files.PARTIAL}"
        link.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # some network and FAT drives have no links
            link.symlink_to(best.relative_to(run))
            link.replace(name)
            return
    logger.info("The best checkpoint is %s", best)
