"""One clip from frames and waveform to a logit, at the paper's two sizes; and retrieval's pairs a second."""

import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tvlt_fast import Predictor, Tvlt, TvltConfig
from tvlt_fast.benchmark.workload import Workload
from tvlt_fast.benchmark.yardstick import ATTENTION, Inputs
from tvlt_fast.models.tvlt import Planner
from tvlt_fast.recipes.recipe import Recipe
from tvlt_fast.recipes.runtime import autocast
from tvlt_fast.tasks.inputs import subwords
from tvlt_fast.training.synthetic import synthetic_batch

from .baselines import Peer
from .support import DEVICE, HAS_GPU, by_librosa, by_torchaudio, on_gpu

SIZES = pytest.mark.parametrize(("seconds", "frames"), [(10, 4), (20, 8)])
ROUNDS = 30 if HAS_GPU else 5
YARDSTICKS = {
    f"torchaudio + {peer}": peer
    for peer in (Peer(bf16=HAS_GPU, attention=name) for name in (ATTENTION if HAS_GPU else ["flash"]))
}
PEERS = {"librosa + authors fp32 eager": Peer("authors", compiled=False, bf16=False)} | YARDSTICKS
PEERS |= {} if HAS_GPU else {"torchaudio + yardstick fp32 eager": Peer(compiled=False, bf16=False, attention="flash")}
SPEECH = "First chop the onions finely, then warm some oil in a wide pan and stir them until they turn golden. "


def host_clip(seconds, frames):
    return torch.randint(256, (frames, 3, 224, 224), dtype=torch.uint8), 0.1 * torch.randn(44_100 * seconds)


@pytest.mark.parametrize(("seconds", "frames"), [pytest.param(1, 1, id="toy"), (10, 4), (20, 8)])
@pytest.mark.parametrize("contender", ["tvlt-fast", *PEERS])
@torch.no_grad()
def test_one_clip(timed, seconds, frames, contender):
    """Every contender starts from the host's memory, and its logit is read back."""
    workload = Workload(tiny=seconds == 1)
    if contender == "tvlt-fast":
        predict = Predictor(Tvlt(TvltConfig(**workload.sizes)).to(DEVICE))
    else:
        peer = PEERS[contender]
        uses_librosa = contender.startswith("librosa")
        model = peer.build(workload, DEVICE).eval()
        features = by_librosa if uses_librosa else by_torchaudio(DEVICE)
        model = model.bfloat16() if peer.bf16 else model  # as ours casts its weights once too
        run = peer.running(
            lambda video, mel: model.match(video / 127.5 - 1, mel),
            DEVICE,
            **{"mode": "reduce-overhead"} if HAS_GPU else {},
        )

        def predict(video, waveform):
            mel = features(waveform[None] if uses_librosa else waveform[None].to(DEVICE)).to(DEVICE)
            return run(video[None].to(DEVICE), F.pad(mel, (0, 0, 0, -mel.shape[1] % 16), value=-1)[:, None])

    clip = host_clip(seconds, frames)
    group = f"one clip: {seconds} s, {frames} frames"
    assert np.isfinite(
        timed(lambda: predict(*clip).item(), group, contender, rounds=ROUNDS, warm_up=3 if HAS_GPU else 1)
    )


@functools.cache
def spoken():
    pytest.importorskip("piper", reason="piper-tts is not installed")
    from tvlt_fast.data.shards.speech import Speaker

    return Speaker("en_US-ljspeech-medium").speak(5 * SPEECH)


@SIZES
@pytest.mark.parametrize("contender", ["tvlt-fast", "openai/whisper-base", "openai/whisper-small"])
@torch.no_grad()
def test_textless_beside_recognition_and_the_text_model(timed, seconds, frames, contender):
    video = host_clip(seconds, frames)[0]
    waveform = spoken()[: 44_100 * seconds]
    group = f"textless: {seconds} s of speech, {frames} frames"
    if contender == "tvlt-fast":
        predict = Predictor(Tvlt().to(DEVICE))
        timed(lambda: predict(video, torch.from_numpy(waveform)).item(), group, contender, rounds=ROUNDS, warm_up=1)
        return
    import scipy.signal

    from tvlt_fast.data.shards.speech import Transcriber

    recogniser = Transcriber(contender, DEVICE)
    model = Tvlt(TvltConfig(language="text")).to(DEVICE)
    waveform = scipy.signal.resample_poly(waveform, 160, 441)  # not timed, in its favour

    def through_text():
        with autocast("auto", DEVICE):
            text = " ".join(cue.text for cue in recogniser.listen(waveform))
            frames = model.video_patches(video[None].to(DEVICE))
            model(plan=Planner(model.config, DEVICE).summary("match", subwords(model, [text]), frames)).item()
        return text

    assert "onions" in timed(through_text, group, f"{contender} + text model", rounds=3, warm_up=1)


@pytest.mark.parametrize("contender", ["tvlt-fast", *ATTENTION])
@pytest.mark.parametrize("tiny", [True, on_gpu(False)], ids=["toy", "base"])
@torch.no_grad()
def test_retrieval_pairs(timed, tiny, contender):
    """One video against 32 ragged sounds. The yardstick, too, is given tokens that are already embedded."""
    workload = Workload(4, 1, 64, ragged=True, tiny=True) if tiny else Workload(ragged=True)
    if contender == "tvlt-fast":
        task = Recipe.load("retrieval", init="", **workload.sizes).build_task()
        task.model.to(DEVICE).eval()
        batch = synthetic_batch(workload.mel_lengths, workload.frames, DEVICE)
        with autocast("bf16", DEVICE):
            queries = task.ranker.queries(batch)
            candidate = task.ranker.candidates(batch)[0]

        def score():
            with autocast("bf16", DEVICE):
                return task.ranker.relevance(candidate, queries, workload.batch)
    else:
        peer = Peer(attention=contender)
        inputs = Inputs.of(workload, DEVICE)
        model = peer.build(workload, DEVICE).eval()
        contender = str(peer)
        tokens = torch.cat([model.cls_token.expand(workload.batch, -1, -1), *model.embed(inputs.video, inputs.mel)], 1)
        valid = F.pad(inputs.audio_valid, (1, 0), value=True)
        head = model.matching_score
        run = peer.running(
            lambda: head["fc"](head["pooler"]["dense"](model.encode(tokens, valid)[:, 0]).tanh()), DEVICE
        )
        score = run

    group = f"retrieval: {'toy model' if tiny else 'ragged'}"
    assert timed(score, group, contender, items=(workload.batch, "pairs"), rounds=8).isfinite().all()
