"""A frame is what a player or a browser shows: in SDR, cropped as its container says, whole, and over white."""

import struct

import av
import numpy as np
import PIL.Image
import pillow_heif
import pytest
from av.video.reformatter import Colorspace
from hypothesis import given
from hypothesis import strategies as st

from tests.media.support import GREEN, RED, cut_short, numbers_of, picture, remux, write_video
from tests.media.test_frames import assert_colours
from tvlt_fast import MediaError, load_clip
from tvlt_fast.media import colour, images

# From ITU-R BT.2087 and SMPTE EG 432-1, for linear light.
TO_BT2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
TO_DISPLAY_P3 = np.array([[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]])


def as_pq(light):
    power = (203 * light / 10_000) ** (2610 / 16384)
    return ((3424 / 4096 + 2413 / 128 * power) / (1 + 2392 / 128 * power)) ** (2523 / 32)


def as_hlg(light):
    shown = 0.203 * light
    scene = shown * np.maximum(shown @ [0.2627, 0.678, 0.0593], 1e-9)[..., None] ** (-0.2 / 1.2)
    upper = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), upper)


ENCODINGS = {
    "HLG": (18, 9, lambda light: as_hlg(light @ TO_BT2020.T)),
    "PQ": (16, 9, lambda light: as_pq(light @ TO_BT2020.T)),
    "BT.2020": (14, 9, lambda light: (light @ TO_BT2020.T) ** (1 / 2.4)),
    "Display P3": (1, 12, lambda light: (light @ TO_DISPLAY_P3.T) ** (1 / 2.4)),
}


def encoded(rgb, encoding):
    return (65535 * ENCODINGS[encoding][2]((rgb / 255) ** 2.4) + 0.5).astype(np.uint16)


def write_frames(path, frames, codec, pixels, **tags):
    with av.open(str(path), "w") as file:
        stream = file.add_stream(
            codec,
            10,
            {"crf": "8"} if "x26" in codec else {},
            width=frames[0].width,
            height=frames[0].height,
            pix_fmt=pixels,
        )
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
        for frame in [*frames, None]:
            file.mux(stream.encode(frame))
    return path


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize(("name", "codec"), [("a.mov", "libx264"), ("a.mkv", "libx265")])
def test_hdr_and_wide_gamut_video_shows_its_true_colours(tmp_path, encoding, name, codec):
    transfer, primaries, _ = ENCODINGS[encoding]
    frame = av.VideoFrame.from_ndarray(encoded(picture(5), encoding), "rgb48le")
    frame = frame.reformat(format="yuv420p10le", dst_colorspace=Colorspace.BT2020, dst_color_range="MPEG")
    frame.color_trc = transfer
    frame.color_primaries = primaries
    tags = {"color_trc": transfer, "color_primaries": primaries, "colorspace": 9}
    frames = load_clip(write_frames(tmp_path / name, [frame], codec, "yuv420p10le", **tags)).frames
    assert numbers_of(frames) == [5] * 8
    assert_colours(frames)


@pytest.mark.parametrize("encoding", ["HLG", "PQ"])
@given(st.tuples(*[st.integers(20, 200)] * 3))
def test_tone_mapping_keeps_all_but_the_highlights_and_does_not_clip_those(encoding, rgb):
    tags = ENCODINGS[encoding][:2]
    np.testing.assert_allclose(colour.to_sdr(encoded(np.array([rgb]), encoding), *tags), [rgb], atol=2)
    greys = np.array([200, 255, 340, 490])[:, None].repeat(3, 1)  # the last is 1,000 nits
    shown = colour.to_sdr(encoded(greys, encoding), *tags)[:, 0].astype(int)
    assert (np.diff(shown) > 3).all()
    assert shown[1] > 225


def test_an_hdr_photograph_shows_its_true_colours(tmp_path):
    photo = pillow_heif.from_bytes("RGB;16", (128, 96), encoded(picture(5), "PQ").tobytes())
    photo.save(tmp_path / "a.hif", quality=95, transfer_characteristics=16, color_primaries=9, matrix_coefficients=9)
    np.testing.assert_allclose(load_clip(tmp_path / "a.hif").frames[0, :, 180, [30, 190]].T, [RED, GREEN], atol=15)


def with_clean_aperture(path, width, height, right, down):
    """Puts a `clap` box into the sample entry of an MP4 whose index is last."""
    data = bytearray(path.read_bytes())
    box = struct.pack(">I4s8i", 40, b"clap", width, 1, height, 1, right, 1, down, 1)
    index = data.rindex(b"moov")
    for name in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1"):
        at = data.index(name, index) - 4
        (size,) = struct.unpack_from(">I", data, at)
        struct.pack_into(">I", data, at, size + len(box))
    path.write_bytes(data[: at + size] + box + data[at + size :])
    return path


@pytest.mark.parametrize("turns", [0, 1])
@pytest.mark.parametrize("suffix", ["mov", "mkv"])
def test_the_crop_that_a_container_asks_for_is_made(tmp_path, suffix, turns):
    def bordered(number):
        inner = np.rot90(picture(number), -turns)
        whole = np.full((inner.shape[0] + 48, inner.shape[1] + 80, 3), (255, 0, 255), np.uint8)
        whole[40:-8, 16:-64] = inner
        return whole

    height, width, _ = bordered(0).shape
    path = write_video(
        tmp_path / "a.mp4", 1, size=(width, height), draw=bordered,
        prepare=lambda writer: writer.video.set_display_rotation(90 * turns),
    )  # fmt: skip
    path = remux(with_clean_aperture(path, width - 80, height - 48, -24, 16), tmp_path / f"b.{suffix}", 1, 1)
    frames = load_clip(path, num_frames=2).frames
    plain = load_clip(write_video(tmp_path / "plain.mp4", 1), num_frames=2).frames
    assert numbers_of(frames) == [0, 5]
    assert (frames.float() - plain).abs().mean() < 3
    assert av.logging.get_level() is None


@pytest.mark.parametrize(
    ("name", "options"), [("tiles.heic", {"tile_size": 128}), ("plain.heic", {}), ("a.avif", {}), ("a.gif", {})]
)
@pytest.mark.parametrize("turned", [False, True])
def test_a_photograph_in_a_video_container_is_one_whole_upright_image(tmp_path, name, options, turned):
    exif = PIL.Image.Exif()
    exif[0x0112] = 6 if turned and name != "a.gif" else 1
    image = PIL.Image.fromarray(np.rot90(picture(77, 320, 240), exif[0x0112] == 6))
    saver = pillow_heif.from_pillow(image) if name.endswith("heic") else image
    saver.save(tmp_path / name, quality=95, exif=exif.tobytes(), **options)
    if options:
        assert pillow_heif.open_heif(tmp_path / name).info["tiling"]["num_columns"] > 1
    clip = load_clip(tmp_path / name)
    assert (numbers_of(clip.frames), clip.end) == ([77], 0)
    assert_colours(clip.frames)


@pytest.mark.parametrize("name", ["a.heic", "a.avif", "a.jpg", "a.png", "a.webp", "a.bmp", "a.gif"])
def test_half_of_an_image_is_an_error(tmp_path, name):
    image = PIL.Image.fromarray(np.random.default_rng(0).integers(256, size=(96, 128, 3), dtype=np.uint8))
    (pillow_heif.from_pillow(image) if name == "a.heic" else image).save(tmp_path / name)
    with pytest.raises(MediaError, match=name):
        load_clip(cut_short(tmp_path / name, 0.5))


def ink():
    """A black bar and a half-transparent one, on transparent black."""
    rgba = np.zeros((96, 96, 4), np.uint8)
    rgba[32:64, :, 3] = 255
    rgba[64:, :, 3] = 128
    return rgba


@pytest.mark.parametrize(
    ("name", "mode"),
    [("a.png", "RGBA"), ("a.png", "LA"), ("a.png", "P"), ("a.tiff", "RGBA"), ("a.webp", "RGBA"), ("a.avif", "RGBA")],
)
def test_a_transparent_image_is_shown_over_white(tmp_path, name, mode):
    PIL.Image.fromarray(ink()).convert(mode).save(tmp_path / name)
    frame = load_clip(tmp_path / name).frames[0]
    np.testing.assert_allclose(frame[:, [20, 112, 200], 112], [[255, 0, 127]] * 3, atol=3)


@pytest.mark.parametrize(
    ("name", "codec", "pixels"),
    [("a.webm", "libvpx-vp9", "yuva420p"), ("a.mov", "prores_ks", "yuva444p10le"), ("a.mov", "qtrle", "argb")],
)
def test_transparent_video_is_shown_over_white(tmp_path, name, codec, pixels):
    frames = [av.VideoFrame.from_ndarray(ink(), "rgba") for _ in range(3)]
    clip = load_clip(write_frames(tmp_path / name, frames, codec, pixels))
    np.testing.assert_allclose(clip.frames[:, 1, [20, 112, 200], 112], [[255, 0, 127]] * 8, atol=4)


def test_the_unused_byte_of_a_screen_recording_is_not_transparency(tmp_path):
    frame = av.VideoFrame.from_ndarray(np.pad(picture(3), ((0, 0), (0, 0), (0, 1))), "rgba")
    assert_colours(load_clip(write_frames(tmp_path / "a.avi", [frame], "rawvideo", "bgra")).frames)


@pytest.mark.parametrize("name", ["a.gif", "a.webp", "a.png", "a.avif"])
def test_an_animation_is_a_video(tmp_path, name):
    first, *rest = (PIL.Image.fromarray(picture(number)) for number in range(5))
    first.save(
        tmp_path / name, save_all=True, append_images=rest, duration=[100, 200, 100, 300, 300], quality=95, loop=0
    )
    clip = load_clip(tmp_path / name, num_frames=10)
    assert (numbers_of(clip.frames), clip.end) == ([0, 1, 1, 2, 3, 3, 3, 4, 4, 4], pytest.approx(1))
    assert_colours(clip.frames)
    assert numbers_of(load_clip(tmp_path / name, 0.5, 0.9, 2).frames) == [3, 4]


def test_an_animation_past_the_limit_is_refused(tmp_path, monkeypatch):
    first, second = (PIL.Image.fromarray(picture(number)) for number in range(2))
    first.save(tmp_path / "a.webp", save_all=True, append_images=[second])
    monkeypatch.setattr(images, "MAX_PIXELS", 20_000)
    with pytest.raises(MediaError, match="2 frames of 128 x 96; the limit is 20,000 pixels"):
        load_clip(tmp_path / "a.webp")
