"""The vectors that an index stores for VATT and RESERVE are those that their training aligns."""

import dataclasses

import torch
import torch.nn.functional as F

import tvlt_fast
from tests.tasks.support import clips_of, task_of
from tvlt_fast.tasks.projection import projector_for
from tvlt_fast.tasks.siblings.vatt import common_spaces


def projected(recipe, clips, **fields):
    """Return the task, the features that training has for three clips, the projector, and those clips."""
    task = task_of(recipe, **fields)
    settings = clips_of(recipe)
    dataset = tvlt_fast.ClipDataset(clips, training=False, text=True, **dataclasses.asdict(settings))
    batch = tvlt_fast.collate([dataset[row] for row in range(3)])
    projector = projector_for(task.model.eval(), "it", settings.num_frames)
    return task, task.objectives[0].encode(batch)[0], projector, batch


@torch.no_grad()
def test_vatts_vectors_are_those_of_its_two_losses(clips):
    task, features, projector, batch = projected("vatt-tiny", clips)
    fine, coarse = common_spaces(task.model, features["video"])
    expected = {"video": fine, "video_for_text": coarse, "sound": features["audio"]}
    torch.testing.assert_close(projector.vectors(batch), {name: F.normalize(rows) for name, rows in expected.items()})
    texts = [clip.text for clip in batch.clips]
    torch.testing.assert_close(projector.text_vectors(texts), F.normalize(features["text"]))


@torch.no_grad()
def test_reserves_vectors_are_the_means_of_its_frames_and_of_its_guesses_from_the_sound(clips):
    _task, features, projector, batch = projected("reserve-tiny", clips, matching_text_probability=0.0)
    expected = {"video": features["frame_loss/answers"], "sound": features["frame_loss/guesses"]}
    means = {name: F.normalize(F.normalize(rows).view(3, 4, -1).mean(1)) for name, rows in expected.items()}
    torch.testing.assert_close(projector.vectors(batch), means)
