"""What RESERVE is given: the loudness of its segments, and what stands where in its sequences."""

import collections
import dataclasses

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.tasks.support import CPU, clips_of, task_of
from tvlt_fast.batch import ClipInfo
from tvlt_fast.errors import SettingError
from tvlt_fast.models.reserve import Reserve, ReserveConfig
from tvlt_fast.models.reserve.sequences import AUDIO_SPAN, MASK
from tvlt_fast.tasks.inputs import embed_clips
from tvlt_fast.tasks.siblings.prompts import Prompt, mel_thirds, read_blanks, read_prompts
from tvlt_fast.tasks.siblings.reserve_sequences import SpanPlanner, SpanSettings
from tvlt_fast.training.synthetic import full_batch


@pytest.fixture(scope="module")
def model():
    """Of base size and without weights. Its `embed` returns the sequences that it is given."""
    with torch.device("meta"):
        model = Reserve(ReserveConfig(tokenizer="hashed"))
    model.embed = lambda sequences, *_: sequences
    return model


def batch_of(count=1, **fields):
    return full_batch(clips_of("reserve-tiny", **fields), count, CPU)


def test_a_quiet_segment_stays_quiet_beside_a_loud_one():
    batch = batch_of(2, num_frames=2)
    noise = batch.waveforms[0].chunk(2)[0]
    waveform = torch.cat([noise, noise / 1000])
    batch = dataclasses.replace(batch, waveforms=torch.stack([waveform, waveform / 2]))
    mel = mel_thirds(batch, 2, 10).unflatten(0, (2, 2, 3))
    loud, quiet = mel[0].expm1()
    assert loud.mean() > 1
    torch.testing.assert_close(quiet * 1e6, loud, rtol=1e-3, atol=1e-3)  # 60 dB
    torch.testing.assert_close(mel[1], mel[0], rtol=1e-3, atol=1e-5)  # each clip has a gain of its own


def test_a_window_of_nothing_but_faint_noise_stays_quiet():
    """As a pause in a long video does in the release, which sets one gain for the whole file."""
    batch = batch_of(2, num_frames=2)
    noise = batch.waveforms[0] / batch.waveforms[0].abs().max()
    batch = dataclasses.replace(batch, waveforms=torch.stack([noise, noise / 1000]))
    loud, quiet = mel_thirds(batch, 2, 10).expm1().chunk(2)
    torch.testing.assert_close(quiet * 1e4, loud, rtol=1e-3, atol=1e-3)  # 60 dB down, and raised by 20


@pytest.mark.parametrize("samples", [0, 3, 5000])
def test_silence_has_no_energy(samples):
    batch = dataclasses.replace(batch_of(), clips=[ClipInfo(0, 0, samples)], waveforms=torch.zeros(1, samples))
    assert torch.equal(mel_thirds(batch, 4, 10), torch.zeros(12, 10, 64))


@pytest.mark.parametrize("seed", range(4))
def test_a_long_description_is_cut_and_the_segments_are_not(model, seed):
    words = tuple(((at + 0.5) / 96, f"word{at}") for at in range(96))

    def matching(cells):
        clip = ClipInfo(0, seed, 1, words=words, cells=cells)
        return SpanPlanner(model, 16, SpanSettings()).plan(clip, 0, 0).sequences[-1].tokens

    bare = matching({})
    described = matching({"title": "discs", "description": "long " * 700})
    assert len(described) == 640
    assert described[-len(bare) :] == bare
    assert described[0] == (*model.tokenizer.encode("discs"), 0, -1)


def test_a_blank_is_in_the_last_segment_with_a_frame_and_in_place_of_its_sound(model):
    _first, sequence = read_blanks(model, batch_of(2), [Prompt(0), Prompt(1, "a", "disc")], "sound")
    assert sequence.frames == [(4, 0), (5, 1), (6, 2), (7, 3)]
    sound = [(AUDIO_SPAN, slot // 18, 4 * 18 + slot) for slot in range(3 * 18)]
    before, after = model.tokenizer.encode("a disc")
    assert sequence.tokens == [*sound, (before, 3, -1), (MASK, 3, -1), (after, 3, -1)]


def test_cloze_refuses_sound_that_it_would_not_hear():
    with pytest.raises(SettingError, match="num_frames must exceed 1"):
        task_of("reserve-cloze-tiny", num_frames=1, evidence="sound")


def test_embed_hears_all_sixteen_segments(model):
    (sequence,) = embed_clips(model, batch_of(num_frames=16))
    assert [target for token_id, _, target in sequence.tokens if token_id == AUDIO_SPAN] == list(range(16 * 18))


@pytest.mark.parametrize("read", [read_prompts, read_blanks])
@given(before=st.integers(0, 300), after=st.integers(0, 300), said=st.lists(st.integers(0, 99), min_size=4, max_size=4))
def test_long_words_fill_the_room_and_leave_every_segment_its_share(model, read, before, after, said):
    words = tuple((segment / 4, "said") for segment, count in enumerate(said) for _ in range(count))
    batch = dataclasses.replace(batch_of(window_samples=100), clips=[ClipInfo(0, 0, 0, words=words)])
    (sequence,) = read(model, batch, [Prompt(0, "far " * before + "choice", "next " * after)], "subtitles")
    ids = [token_id for token_id, *_ in sequence.tokens]
    choice, subtitle = model.tokenizer.encode("choice said")
    assert ids[ids.index(MASK) - 1] == choice
    assert len(ids) == min(before + after + sum(said) + 2 + (read is read_prompts), 160)
    kept = collections.Counter(segment for token_id, segment, _ in sequence.tokens if token_id == subtitle)
    for (_frame, segment), count in zip(sequence.frames, said, strict=True):
        assert kept[segment] >= min(count, max(kept.values(), default=0) - 1)
