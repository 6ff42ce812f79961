import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.data.support import batches
from tvlt_fast.batch import Batch, ClipInfo
from tvlt_fast.recipes.training_settings import AugmentationSettings
from tvlt_fast.training.augment import augmented

WARPS = {"gain_db": 10.0, "time_warp": 0.2, "formant_warp": 0.2}
EVERYTHING = AugmentationSettings(min_crop_area=0.3, flip=True, time_mask=0.3, frequency_mask=0.3, **WARPS)
SEEDS = st.integers(0, 2**62)


def ramps(seeds, samples=20_000):
    """The first channel is each pixel's column, and the second its line."""
    lines, columns = torch.meshgrid(torch.arange(200), torch.arange(250), indexing="ij")
    video = torch.stack([columns, lines, lines]).byte().expand(len(seeds), 2, -1, -1, -1).contiguous()
    noise = torch.randn(len(seeds), samples, generator=torch.Generator().manual_seed(0)) / 10
    return Batch([ClipInfo(0, seed, samples) for seed in seeds], video, [2] * len(seeds), noise)


def test_by_default_a_batch_is_untouched():
    batch = ramps([0])
    assert augmented(batch, AugmentationSettings()) is batch


@given(SEEDS, st.floats(0.1, 0.9))
def test_a_crop_keeps_its_area_and_aspect_and_is_the_same_in_every_frame(seed, least):
    (frames,) = augmented(ramps([seed]), AugmentationSettings(min_crop_area=least)).video.float()
    width = (frames[0, 0, 0, -1] - frames[0, 0, 0, 0]) / 249
    height = (frames[0, 1, -1, 0] - frames[0, 1, 0, 0]) / 199
    assert least - 0.02 <= width * height <= 1
    assert 0.73 <= width / height <= 1.37
    assert torch.equal(frames[0], frames[1])


def test_about_half_of_the_clips_are_mirrored_exactly():
    batch = ramps(range(40))
    video = augmented(batch, AugmentationSettings(flip=True)).video
    mirrored = sum(torch.equal(frames, batch.video[0].flip(-1)) for frames in video)
    assert 10 < mirrored < 30
    assert sum(torch.equal(frames, batch.video[0]) for frames in video) == 40 - mirrored


def test_time_masks_silence_up_to_their_share_and_leave_the_rest():
    batch = ramps(range(20))
    masked = augmented(batch, AugmentationSettings(time_mask=0.4)).waveforms
    shares = (masked == 0).float().mean(1)
    assert shares.max() <= 0.401
    assert shares.mean() > 0.1
    assert torch.equal(masked[masked != 0], batch.waveforms[masked != 0])
    assert batch.waveforms.all()


def test_frequency_masks_remove_mel_bands_and_leave_the_rest():
    batch = ramps(range(20))
    losses = (batch.mel() - augmented(batch, AugmentationSettings(frequency_mask=0.3)).mel())[:, 4:-4].mean(1)
    assert 0.08 < (losses > 0.5).float().mean() < 0.2  # by 20 dB or more
    assert (losses.abs() < 0.01).float().mean(1).min() > 0.6


def sounds(waveform, seeds):
    clips = [ClipInfo(0, seed, len(waveform)) for seed in seeds]
    no_video = torch.zeros(len(clips), 0, 3, 16, 16, dtype=torch.uint8)
    return Batch(clips, no_video, [0] * len(clips), waveform.repeat(len(clips), 1))


def test_the_gain_spans_its_decibels_both_ways():
    batch = ramps(range(60))
    gains = 20 * (augmented(batch, AugmentationSettings(gain_db=10)).waveforms / batch.waveforms).log10()
    assert gains.std(1).max() < 1e-4
    assert -10 <= gains.min() < -8
    assert 8 < gains.max() <= 10


@pytest.mark.parametrize(("frames", "max_shift"), [(30, 3), (400, 8)])
def test_a_time_warp_moves_a_click_by_its_share_and_never_far(frames, max_shift):
    click = torch.zeros(512 * frames)
    click[512 * 10] = 1
    batch = sounds(click, range(60))
    warped = augmented(batch, AugmentationSettings(time_warp=0.1))
    shifts = warped.mel().mean(2).argmax(1) - 10
    assert warped.mel().shape == batch.mel().shape
    assert -max_shift <= shifts.min() < -max_shift / 2
    assert max_shift / 2 < shifts.max() <= max_shift


def test_a_formant_warp_moves_the_envelope_and_leaves_the_harmonics():
    pitches = 220 * torch.arange(1, 20)[:, None]
    formant = (-((pitches - 1500) / 500).square()).exp() + 0.01
    voice = (0.02 * formant * (2 * torch.pi * pitches / 44_100 * torch.arange(20_000)).sin()).sum(0)
    batch = sounds(voice, range(30))
    plain = batch.mel()[0, 20]
    warped = augmented(batch, AugmentationSettings(formant_warp=0.1)).mel()[:, 20]
    loudest = warped.unfold(1, 15, 1).mean(2).argmax(1)
    assert loudest.max() - loudest.min() >= 5
    harmonics = [band for band in range(3, 45) if plain[band] == plain[band - 2 : band + 3].max()]
    assert len(harmonics) == 6
    for band in harmonics:
        assert ((warped[:, band - 2 : band + 3].argmax(1) - 2).abs() <= 1).all()


@given(SEEDS, st.integers(0, 9000))
def test_a_warped_clip_does_not_depend_on_a_longer_one_beside_it(seed, samples):
    both = ramps([seed, 1])
    both.clips[0].samples = samples
    alone = Batch(both.clips[:1], both.video[:1], [2], both.waveforms[:1, : max(samples, 1)])
    together, expected = (augmented(batch, AugmentationSettings(**WARPS)).mel()[0] for batch in (both, alone))
    torch.testing.assert_close(together[: len(expected)], expected, rtol=0, atol=1e-4)
    assert (together[len(expected) :] == -1).all()


def test_a_clip_and_its_negative_do_not_depend_on_their_batch(clips):
    def seen(size):
        by_clip = []
        for batch in batches(clips, 6, size):
            batch = augmented(batch, EVERYTHING)
            by_clip += [batch.video[[place, clip.partner]] for place, clip in enumerate(batch.clips)]
        return by_clip

    torch.testing.assert_close(seen(6), seen(1))


@given(SEEDS, st.integers(0, 19_999))
def test_a_clips_sound_does_not_depend_on_its_padding(seed, samples):
    together = ramps([seed, 1])
    together.waveforms[0, samples:] = 0
    together.clips[0] = ClipInfo(0, seed, samples)
    alone = Batch(together.clips[:1], together.video[:1], [2], together.waveforms[:1, :samples])
    masked = augmented(together, EVERYTHING).waveforms[0]
    torch.testing.assert_close(masked[:samples], augmented(alone, EVERYTHING).waveforms[0])
    assert not masked[samples:].any()
