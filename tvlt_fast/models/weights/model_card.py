"""The README.md of saved weights, in the form that the Hugging Face hub shows as a model card."""

import contextlib
import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ... import files
from . import checksums, storage

CARD_FILE = "README.md"
MAX_LABELS = 1000  # that a card lists; config.json has them all
# The settings with text for a value that a card shows. Any other text may be a path, or the name of something private.
NAMED_CHOICES = {"task", "modality", "optimizer", "schedule", "precision"}
NAMED_CHOICES |= {"language", "pooling", "activation", "audio_patch"}
PIPELINES = {"audio": "audio-classification", "video": "video-classification", "both": "video-classification"}
VALIDATION = "validation_"


@dataclasses.dataclass(frozen=True)
class CardScores:
    metrics: Mapping[str, float]
    basis: str  # a sentence that says what they were measured on


def card_text(document: dict[str, Any], parameters: int, scores: CardScores | None, source: str) -> str:
    """Describe the weights whose config.json is `document`. `source` is what a reader passes to load them."""
    recipe = document.get("recipe", {})
    labels = document["labels"]
    modality = recipe.get("modality", "both")
    header = ["library_name: tvlt-fast", f"tags: [{json.dumps(document['model'])}]"]
    if labels and recipe.get("task", "classify") == "classify":
        header.append(f"pipeline_tag: {PIPELINES[modality]}")
    alone = {"audio": " It reads sound alone.", "video": " It reads frames alone.", "both": ""}[modality]
    command = "predict" if labels else "embed"
    sections = [
        "\n".join(["---", *header, "---"]),
        f"# {document['model'].upper()}{' classifier' if labels else ''}",
        f"A model of {parameters:,} parameters, saved by tvlt-fast.{alone}",
        "## Use",
        f'```python\nimport tvlt_fast\n\nresults = tvlt_fast.{command}({json.dumps(source)}, "FILE")\n```',
    ]
    if labels:
        more = f" These are the first {MAX_LABELS}; config.json has all." if len(labels) > MAX_LABELS else ""
        sections += ["## Labels", f"{len(labels)}, in the order of the outputs.{more}", _block(labels[:MAX_LABELS])]
    if scores:
        rounded = {name: round(float(value), 4) for name, value in scores.metrics.items()}
        sections += ["## Scores", scores.basis, _block(rounded)]
    sections += ["## Architecture", _block(_shown(document["config"]))]
    if training := _shown({name: value for name, value in recipe.items() if name not in document["config"]}):
        sections += ["## Inputs and training", _block(training)]
    return "\n\n".join(sections) + "\n"


def _shown(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if isinstance(value, int | float) or name in NAMED_CHOICES}


def _block(values: list[str] | dict[str, Any]) -> str:
    """Write values as JSON in a code block. Text is quoted and on one line there, so it cannot end the block."""
    text = json.dumps(values, indent=2, ensure_ascii=False).encode(errors="backslashreplace").decode()
    return f"```json\n{text}\n```"


def validation_scores(origin: Path, weights: Path) -> CardScores | None:
    """Find what a run logged when it validated these very weights. `origin` is the run, or one of its checkpoints."""
    with contextlib.suppress(OSError, ValueError, KeyError):  # not a run, or one that has been moved or deleted
        folder = origin.resolve()
        if not (folder / storage.CONFIG_FILE).exists():  # the run has not finished
            folder = (folder, *storage.checkpoints_of(folder))[-1]
        state = json.loads((folder / checksums.STATE_FILE).read_bytes())
        if state["validation_loss"] is None or state["crc32"][storage.TENSOR_FILE] != checksums.crc32(weights):
            return None
        run = folder.parents[1] if folder.parent.name == storage.CHECKPOINTS else folder
        for row in reversed(files.read_json_lines(run / "metrics.jsonl")):
            if row.get("step") == state["step"] and row.get("validation_loss") == state["validation_loss"]:
                metrics = {
                    name.removeprefix(VALIDATION): value
                    for name, value in row.items()
                    if name.startswith(VALIDATION) and isinstance(value, float)
                }
                rows = f"{state['validation_rows']} " if "validation_rows" in state else ""
                return CardScores(metrics, f"On the run's {rows}validation rows, after step {state['step']}.")
    return None
