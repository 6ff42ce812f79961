"""TVLT's contrastive loss, hard negatives, and what classify drops in training."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F

from tests.tasks.support import CPU, task_of
from tvlt_fast.errors import SettingError
from tvlt_fast.ranks import Ranks
from tvlt_fast.tasks.alignment import Alignment, project_clips
from tvlt_fast.tasks.inputs import language_of, own_patches
from tvlt_fast.tasks.masks import drop_modalities
from tvlt_fast.tasks.matching import Matching
from tvlt_fast.training.synthetic import synthetic_batch


def batch_of(mel_lengths, sources=None):
    batch = synthetic_batch(mel_lengths, 2, CPU)
    sources = sources or range(len(mel_lengths))
    clips = [
        dataclasses.replace(clip, origin=(str(source), 0.0)) for clip, source in zip(batch.clips, sources, strict=True)
    ]
    return dataclasses.replace(batch, clips=clips, video=batch.video[..., :32, :48])


@pytest.mark.parametrize("recipe", ["pretrain-fast-tiny", "retrieval-tiny"])
def test_the_loss_is_infonce_on_what_project_gives_each_clip_alone(recipe):
    task = task_of(recipe, contrastive_weight=1.0, contrastive_width=16, temperature=0.2)
    model = task.model.eval()
    (objective,) = (each for each in task.objectives if isinstance(each, Alignment))
    batch = batch_of([9, 0, 30, 14])
    heard = [0, 2, 3]
    sounds = torch.cat([model.project(mel=batch.mel()[at, None, : batch.mel_lengths[at]]) for at in heard])
    frames = torch.cat([model.project(batch.video[at, None]) for at in heard])
    torch.testing.assert_close(sounds.norm(dim=1), torch.ones(3))
    logits = sounds @ frames.T / 0.2
    expected = (F.cross_entropy(logits, torch.arange(3)) + F.cross_entropy(logits.T, torch.arange(3))) / 2
    assert objective.counts(batch) == {"contrastive_loss": 3}
    torch.testing.assert_close(objective.losses(batch, Ranks(CPU))["contrastive_loss"] / 3, expected, atol=1e-4, rtol=0)


def test_a_hard_negative_is_the_nearest_clip_of_another_video():
    model = task_of("pretrain-fast-tiny").model.train()
    sources = [0, 1, 0, 1, 2, 3, 2, 3]
    batch = batch_of([20] * 8, sources)
    objective = Matching(model, both_pairs=True, hard_negatives=1.0)
    sounds, frames = project_clips(model, batch)
    is_own_video = torch.tensor(sources)[:, None] == torch.tensor(sources)
    nearest = (sounds @ frames.T).masked_fill(is_own_video, -2).argmax(1)
    shown = torch.cat([objective.plan(batch, piece).plan.inputs["video"].source for piece in (0, 1)])
    assert torch.equal(shown[0::2], batch.video)
    assert torch.equal(shown[1::2], batch.video[nearest])
    assert nearest.tolist() != [clip.partner for clip in batch.clips]


def test_settings_that_lack_their_other_half_are_refused():
    with pytest.raises(SettingError, match="needs a head: set contrastive_width"):
        task_of("retrieval-tiny", contrastive_weight=1.0)
    with pytest.raises(SettingError, match="hard_negatives needs a contrastive_weight"):
        task_of("retrieval-tiny", hard_negatives=0.5)


def test_modality_dropout_takes_either_but_never_all_that_a_clip_has():
    model = task_of("classify-tiny").model
    batch = batch_of([4] * 200 + [0] * 20)
    audio, video = drop_modalities(batch.clips, language_of(model, batch), own_patches(model, batch), 0.5)
    assert ((audio.counts > 0) | (video.counts > 0)).all()
    assert 35 < (audio.counts[:200] == 0).sum() < 65
    assert 35 < (video.counts == 0).sum() < 65


def test_classify_drops_patches_only_in_training_and_spares_short_inputs():
    task = task_of("classify-tiny", patch_dropout=0.5, modality_dropout=0.0)
    tokens = []
    task.model.encoder.register_forward_pre_hook(lambda _stack, inputs: tokens.append(len(inputs[0])))
    for training in (True, False):
        task.model.train(training)
        task.objectives[0].losses(batch_of([480, 300, 8]), Ranks(CPU))
    assert tokens == [3 * (1 + 12) + 120 + 100 + 4, 3 * (1 + 12) + 240 + 150 + 4]
