"""The sequences that RESERVE makes of one clip: which thirds are heard, read or masked, and what each mask hides."""

import dataclasses
import itertools
from collections.abc import Callable
from pathlib import Path

import numpy as np

from ...batch import ClipInfo
from ...models.reserve.model import SPAN_TOKENS, Reserve
from ...models.reserve.sequences import FRAME_QUERY, MASK, MASK_AUDIO, THIRDS, JointSequence, Token
from ...settings import Settings, setting

CUT_PROBABILITY = 0.1
LONG_SEQUENCE = 4  # one without frames may be this many times max_text_tokens
WEB_SPANS = 38
VIDEO_SPAN_WEIGHT = 4


@dataclasses.dataclass(frozen=True)
class SpanSettings(Settings):
    group_size: int = setting(8, "the segments that the joint encoder sees at once", low=1)
    web_text: str = setting("", "a UTF-8 text file, from which each clip gets one more sequence with masked spans")
    sound_as: str = setting(
        "both", "sound as input and target, as target, or unused", choices=("both", "target", "none")
    )
    span_mask_ratio: float = setting(0.25, "the share of the thirds in each of two masked sets", low=0.01, high=0.5)
    # So that a mask cannot be solved from the sound that spills into the next third.
    neighbour_text_probability: float = setting(0.8, "how often a third beside a mask is read, not heard", high=1)
    matching_text_probability: float = setting(0.5, "how often frames are matched to words, not to sound", high=1)


@dataclasses.dataclass
class SpanPlan:
    """A MASK refers to one of `spans`, counted from the batch's `first_span`, or to -1 if it is not scored."""

    sequences: list[JointSequence]
    spans: list[list[int]]


@dataclasses.dataclass(frozen=True)
class SpanPlanner:
    model: Reserve
    segments: int
    settings: SpanSettings

    def plan(self, clip: ClipInfo, place: int, first_span: int) -> SpanPlan:
        """For the clip at `place` in its batch."""
        rng = clip.random("scripts")
        thirds = THIRDS * self.segments
        per_set = max(int(self.settings.span_mask_ratio * thirds), 1)
        order = rng.permutation(thirds).tolist()
        for_audio = set(order[:per_set])
        for_text = set(order[per_set : 2 * per_set])
        said = [self._ids(words) for words in _lend_words(clip.words_by_part(thirds), for_audio | for_text)]
        passage = self._web_passage(rng)
        offered = [said[third] for third in sorted(for_audio | for_text)] + [ids for ids, is_span in passage if is_span]
        chosen = _choose_spans(offered, len(for_audio | for_text), thirds, rng)
        numbers = iter(np.where(chosen, first_span + chosen.cumsum() - 1, -1).tolist())
        targets = dict(zip(sorted(for_audio | for_text), numbers, strict=False))
        sound_is_target = clip.samples > 0 and self.settings.sound_as != "none"
        sound_is_input = clip.samples > 0 and self.settings.sound_as == "both"

        def hear(sequence: JointSequence, third: int, segment: int, as_text: bool) -> None:
            if as_text or not sound_is_input:
                sequence.add_ids(said[third], segment)
            else:
                sequence.add_audio(place * thirds + third, self.model.audio_slots, segment)

        def text_to_audio(sequence: JointSequence, third: int, segment: int) -> None:
            sequence.add_ids([MASK] if third in for_audio else said[third], segment, targets.get(third, -1))
            sequence.add_ids([MASK_AUDIO] * (third in for_audio and sound_is_target), segment, place * thirds + third)

        def audio_to_text(sequence: JointSequence, third: int, segment: int) -> None:
            if third in for_text:
                sequence.add_ids([MASK], segment, targets[third])
            else:
                is_beside_mask = bool({third - 1, third + 1} & for_text)
                hear(
                    sequence, third, segment, is_beside_mask and rng.random() < self.settings.neighbour_text_probability
                )

        sequences = self._with_frames(place, text_to_audio, rng) + self._with_frames(place, audio_to_text, rng)
        as_text = rng.random() < self.settings.matching_text_probability
        matching = JointSequence()
        for segment in range(self.segments):
            matching.add_ids([FRAME_QUERY], 1 + segment, place * self.segments + segment)
            for third in range(THIRDS * segment, THIRDS * segment + THIRDS):
                hear(matching, third, 1 + segment, as_text)
        most = LONG_SEQUENCE * self.model.config.max_text_tokens
        matching.tokens[:0] = self._description(clip, max(most - len(matching.tokens), 0))
        web = JointSequence()
        for ids, is_span in passage:
            web.add_ids([MASK] if is_span else ids, 0, next(numbers) if is_span else -1)
        sequences += [sequence.truncated(most) for sequence in (matching, web) if sequence.tokens]
        return SpanPlan(sequences, list(itertools.compress(offered, chosen)))

    def _description(self, clip: ClipInfo, room: int) -> list[Token]:
        """Cut to the room that the segments leave, since it is by their sound and words that frames are found."""
        ids = self._ids([str(clip.cells.get(name) or "") for name in ("title", "description", "tags")])
        return [(token_id, 0, -1) for token_id in ids[:room]]

    def _ids(self, words: list[str]) -> list[int]:
        return self.model.tokenizer.encode(" ".join(words))

    def _with_frames(
        self, place: int, write: Callable[[JointSequence, int, int], None], rng: np.random.Generator
    ) -> list[JointSequence]:
        """A sequence for each group. Now and then a group is cut in two, which then cannot see each other."""
        sequences = []
        for first in range(0, self.segments, self.settings.group_size):
            cut = rng.integers(self.settings.group_size) if rng.random() < CUT_PROBABILITY else 0
            for part in filter(None, (range(cut), range(cut, self.settings.group_size))):
                sequence = JointSequence(
                    frames=[(place * self.segments + first + segment, segment) for segment in part]
                )
                for segment, third in itertools.product(part, range(THIRDS)):
                    write(sequence, THIRDS * (first + segment) + third, segment)
                sequences.append(sequence.truncated(self.model.config.max_text_tokens))
        return sequences

    def _web_passage(self, rng: np.random.Generator) -> list[tuple[list[int], bool]]:
        """A stretch of the text file from a random place, as pieces that are kept and masked in turn."""
        if not self.settings.web_text:
            return []
        length = LONG_SEQUENCE * self.model.config.max_text_tokens
        with Path(self.settings.web_text).open("rb") as file:
            file.seek(int(rng.integers(max(file.seek(0, 2) - 6 * length, 1))))
            ids = self._ids(file.read(6 * length).decode(errors="ignore").split()[1:-1])
        room = max(len(ids) // WEB_SPANS, 4)  # a span in each stretch of this many tokens
        pieces = []
        for stretch in (ids[at : at + room] for at in range(0, min(len(ids) - room + 1, WEB_SPANS * room), room)):
            size = min(rng.geometric(1 / 6.7), SPAN_TOKENS, room - 1)
            start = rng.integers(1, room - size + 1)
            pieces += [
                (stretch[:start], False),
                (stretch[start : start + size], True),
                (stretch[start + size :], False),
            ]
        return pieces


def _lend_words(words: list[list[str]], masked: set[int]) -> list[list[str]]:
    """A masked third without words takes the nearest one from a neighbour that can spare it."""
    for third in sorted(masked):
        for neighbour, end in ((third - 1, -1), (third + 1, 0)):
            if not words[third] and 0 <= neighbour < len(words) and len(words[neighbour]) > (neighbour in masked):
                words[third].append(words[neighbour].pop(end))
    return words


def _choose_spans(spans: list[list[int]], from_video: int, most: int, rng: np.random.Generator) -> np.ndarray:
    """Flags for at most `most` that are not empty, favouring the first `from_video`."""
    keys = rng.gumbel(size=len(spans)) + np.log(VIDEO_SPAN_WEIGHT) * (np.arange(len(spans)) < from_video)
    filled = np.array([bool(span) for span in spans])
    return filled & (np.where(filled, -keys, np.inf).argsort().argsort() < most)
