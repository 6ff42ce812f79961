"""What RESERVE's joint encoder reads: token ids, and references to encoded frames and sound."""

import dataclasses
from collections.abc import Iterable

START = 1
MASK = 3
MASK_AUDIO = 4
AUDIO_SPAN = 5
FRAME_QUERY = 6
FIRST_WORD = 10
READ = (MASK, MASK_AUDIO, FRAME_QUERY)  # the tokens whose outputs count
THIRDS = 3  # of a segment, each with a sound and words of its own

# An id, a segment and a target: the row of audio that an AUDIO_SPAN holds, what a READ token should retrieve, or -1.
# The garbage collector tracks named tuples, and a thousand a clip would set off full collections in every step.
Token = tuple[int, int, int]


@dataclasses.dataclass
class JointSequence:
    """Frames and thirds are numbered through the whole batch."""

    tokens: list[Token] = dataclasses.field(default_factory=list)
    frames: list[tuple[int, int]] = dataclasses.field(default_factory=list)  # frame and segment

    def add_ids(self, ids: Iterable[int], segment: int, target: int = -1) -> None:
        self.tokens += [(token_id, segment, target) for token_id in ids]

    def add_audio(self, third: int, slots: int, segment: int) -> None:
        self.tokens += [(AUDIO_SPAN, segment, third * slots + slot) for slot in range(slots)]

    def truncated(self, most: int) -> "JointSequence":
        """Without its last tokens, other than those that are read."""
        room = most - sum(token_id in READ for token_id, _segment, _target in self.tokens)
        kept = []
        for token_id, segment, target in self.tokens:
            room -= token_id not in READ
            if token_id in READ or room >= 0:
                kept.append((token_id, segment, target))
        return JointSequence(kept, self.frames)
