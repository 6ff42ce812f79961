import logging
import os
from pathlib import Path
from typing import Any

import click

from ..data.shards.prepare import prepare
from ..data.shards.shard_index import SKIPPED_FILE, stored_source
from ..data.shards.speech import Speaker, Transcriber
from ..data.sources.source import open_source
from ..ranks import pick_device
from ..recipes.recipe import Recipe
from .options import given, recipe_options, workers_option
from .printing import printable, progress_bar, warn_skipped

SHOWN = 20
VOICE = "en_US-ljspeech-medium"
WHISPER = "openai/whisper-small"


@click.command("prepare")
@click.argument("source")
@click.option("--out", required=True, metavar="DIR", help="the folder for the shards, or a URL such as s3://...")
@click.option("--recipe", default="pretrain", show_default=True, help="the recipe whose clips the shards must serve")
@recipe_options("num_frames", "window_samples", "decoder")
@click.option(
    "--speak",
    metavar="VOICE",
    is_flag=False,
    flag_value=VOICE,
    help=f"use each row's question or text, spoken by a Piper voice ({VOICE}), as its sound",
)
@click.option(
    "--transcribe",
    metavar="MODEL",
    is_flag=False,
    flag_value=WHISPER,
    help=f"use what Whisper ({WHISPER}) hears as each row's text; on the GPU with --workers 0",
)
@workers_option
def command(
    source: str, out: str, recipe: str, speak: str | None, transcribe: str | None, workers: int, **flags: Any
) -> None:
    """Decode SOURCE once, into shards that are far cheaper to train from. Repeat it to finish or repair them."""
    chosen = Recipe.load(recipe, **given(flags))
    manifest = open_source(source, stored=stored_source(Path(out).expanduser()))
    speaker = Speaker(speak) if speak else None
    transcriber = Transcriber(transcribe, pick_device("cpu" if workers else "auto")) if transcribe else None
    with progress_bar() as bar:
        line = bar.add_task("", total=len(manifest))
        outcome = prepare(
            manifest,
            out,
            chosen.clips,
            workers,
            lambda done: bar.update(line, completed=done),
            speaker=speaker,
            transcriber=transcriber,
            decoder=chosen.training.decoder,
        )
    warn_skipped([(row["file"], row["reason"]) for row in outcome.skipped[:SHOWN]])
    logger = logging.getLogger("tvlt_fast")
    for error in outcome.caption_errors[:SHOWN]:
        logger.warning("Kept the video without its captions: %s", error)
    if len(outcome.caption_errors) > SHOWN:
        logger.warning("And so for %d more caption files, which `check` lists", len(outcome.caption_errors) - SHOWN)
    listed = f", as listed in {os.path.join(out, SKIPPED_FILE)}" if outcome.skipped else ""
    click.echo(printable(f"{out} holds {outcome.rows} rows; {len(outcome.skipped)} were skipped{listed}."))
