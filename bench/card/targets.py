"""The speed targets, and how each is read off a card's results. Both sides of a ratio come from that one card."""

import collections
import dataclasses
import re
from collections.abc import Callable

from .record import results_of

OURS = r"tvlt-fast(( bf16| fp32)? eager)?"  # whichever back end the trial chose, as users get it


@dataclasses.dataclass(frozen=True)
class Target:
    what: str
    against: str
    wanted: float
    measure: Callable[[dict], float | None]  # None until its jobs have run
    is_share: bool = False
    at_most: bool = False

    def shown(self, value: float) -> str:
        return f"{value:.0%}" if self.is_share else f"{value:.2f}x"

    def is_met(self, value: float) -> bool:
        return value <= self.wanted if self.at_most else value >= self.wanted


def benchmark_rows(content: dict) -> list[dict]:
    return [row for result in results_of(content, "time ").values() for row in result["rows"]]


def _of_step(job: str, ratio: Callable[[dict, dict], float], peer_name: str = "") -> Callable[[dict], float | None]:
    """`ratio` of our figures and those of the fastest peer whose name holds `peer_name`."""

    def measure(content: dict) -> float | None:
        ours = results_of(content, job).get(job, {"peers": {}})
        peers = [peer for name, peer in ours["peers"].items() if peer_name in name]
        return ratio(ours, max(peers, key=lambda peer: peer["samples_per_s"])) if peers else None

    return measure


def _speed(ours: dict, peer: dict) -> float:
    return ours["samples_per_s"] / peer["samples_per_s"]


def _memory(ours: dict, peer: dict) -> float | None:
    return ours["peak_gib"] / peer["peak_gib"] if ours["peak_gib"] else None


def _worst(groups: str, peers: str = r"(?!tvlt-fast)", ours: str = OURS, column: str = "seconds") -> Callable:
    """Over the groups that match, the lowest ratio of the best matching peer's figure to ours."""

    def measure(content: dict) -> float | None:
        figures = collections.defaultdict(dict)
        for row in benchmark_rows(content):
            if re.search(groups, row["group"]) and column in row:
                figures[row["group"]][row["contender"]] = row[column]
        ratios = []
        for group in figures.values():
            own = [figure for contender, figure in group.items() if re.fullmatch(ours, contender)]
            theirs = [figure for contender, figure in group.items() if re.match(peers, contender)]
            if own and theirs:
                ratios.append(min(theirs) / max(own))
        return min(ratios, default=None)

    return measure


def _bandwidth(op: str) -> Callable[[dict], float | None]:
    def measure(content: dict) -> float | None:
        rows = [row for row in benchmark_rows(content) if row["group"].startswith(f"{op}:")]
        return min((row["share_of_ceiling"] for row in rows if re.fullmatch(OURS, row["contender"])), default=None)

    return measure


def _train(content: dict) -> float | None:
    return results_of(content, "train").get("train", {}).get("share_of_resident")


def _families_memory(content: dict) -> float | None:
    ratio = _worst(f"{FAMILIES}.*training", "original eager", column="peak_gib")(content)
    return ratio and 1 / ratio


FAMILIES = r"accelerate: (?!TVLT|ViT, batch)"
YARDSTICK = "the compiled yardstick on its fastest back end"
TARGETS = [
    Target("step", "the fastest published model", 3, _of_step("step published", _speed)),
    Target("step, full", YARDSTICK, 1.4, _of_step("step full", _speed)),
    Target("step, ragged", YARDSTICK, 1.75, _of_step("step ragged", _speed)),
    Target("peak memory", YARDSTICK, 0.4, _of_step("step full", _memory), is_share=True, at_most=True),
    Target(
        "`pretrain-fast` step, which does less maths",
        YARDSTICK,
        2.5,
        _of_step("step full", lambda ours, peer: _speed(ours["fast"], peer)),
    ),
    Target("`tvlt-fast train` from shards, on 4 cores", "our resident step", 0.95, _train, is_share=True),
    Target("attention, head 32", "the fastest peer", 1.3, _worst("^attention.*head 32.*backward")),
    Target("attention, head 64", "the fastest peer", 1.1, _worst("^attention.*head 64.*backward")),
    Target("MLP", "compiled PyTorch", 1.2, _worst("^mlp.*backward", "compiled")),
    Target("`log_mel`, 1 clip", "torchaudio, eager or compiled", 5, _worst("^log_mel: 1 x")),
    Target("`log_mel`, 32 clips", "torchaudio, eager or compiled", 5, _worst("^log_mel: 32 x")),
    Target("masked patch embedding", "compiled embed, then gather", 3, _worst("^patch_embedding", "compiled embed")),
    *(
        Target(f"`{op}`", "the card's copy bandwidth", 0.85, _bandwidth(op), is_share=True)
        for op in ("add_layer_norm", "unmask", "masked_mse")
    ),
    Target("`Predictor`, one clip", "the authors' pipeline", 20, _worst("^one clip", "librosa")),
    Target("`Predictor`, one clip", "the yardstick on CUDA graphs", 1.25, _worst("^one clip", "torchaudio")),
    Target("`accelerate`, Hugging Face's TVLT", "the original", 4, _worst("accelerate: TVLT", "hugging-face.*eager")),
    Target(
        "`accelerate`, Hugging Face's TVLT",
        "the original, compiled",
        2,
        _worst("accelerate: TVLT", "hugging-face.*compiled"),
    ),
    Target("`accelerate`, each other family", "the original", 1.3, _worst(FAMILIES, "original eager")),
    Target("`accelerate`, each other family", "the original, compiled", 1, _worst(FAMILIES, "original compiled")),
    Target("`accelerate`, memory in training", "the original", 0.7, _families_memory, is_share=True, at_most=True),
    Target("VATT, MERLOT and RESERVE steps", "padded and compiled", 1.3, _worst("^pretraining: (vatt|merlot|reserve)")),
]
