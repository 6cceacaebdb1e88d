"""Which waiting prompts may be let in beside those that are being read.

vLLM reads one prompt after another, so it never asks whether two half-read prompts will both fit in
the cache, or whether the second is about to read what the first will leave there.
"""

from collections.abc import Callable, Mapping, Sequence

from everytoken_engine.scheduling.shares import Prompt


class Door:
    """For one step."""

    def __init__(
        self,
        prompts: Sequence[Prompt],
        *,
        step: int,
        places: int,
        free_blocks: int,
        blocks_for: Callable[[int], int],
    ) -> None:
        self._step, self._places, self._blocks_for = step, places, blocks_for
        self.readers = [prompt for prompt in prompts if prompt.is_admitted]
        self._free_blocks = free_blocks - sum(
            blocks_for(reader.length) - blocks_for(reader.offset) for reader in self.readers
        )
        self.hopeful: list[Prompt] = []
        self.kept_out: list[Prompt] = []
        waiting = [prompt for prompt in prompts if not prompt.is_admitted] if places > 0 else []
        for prompt in sorted(waiting, key=lambda each: (not each.was_preempted, each.number)):
            has_room = self.has_room_for(prompt)
            (self.hopeful if has_room else self.kept_out).append(prompt)
            # Small prompts would take the room for ever, as it came free.
            if not has_room and (prompt.was_preempted or prompt.overtaken > prompt.length):
                break

    def has_room_for(self, prompt: Prompt) -> bool:
        """With no prompt half read, the engine is the judge, since this count errs upwards."""
        if self._step < prompt.retry_at:
            return False
        fits = not self.readers or self._blocks_for(prompt.length) <= self._free_blocks
        return fits and self._places > 0

    def let_in(self, prompt: Prompt) -> None:
        self.readers.append(prompt)
        self._places -= 1
        self._free_blocks -= self._blocks_for(prompt.length)

    def leader_of(
        self, prompt: Prompt, *, planned: Mapping[Prompt, int], hash_tokens: int
    ) -> Prompt | None:
        """The reader that has yet to read a part of this prompt. A hash covers all before it."""
        for reader in self.readers:
            block = max(reader.offset + planned.get(reader, 0), prompt.offset) // hash_tokens
            if have_in_common(reader, prompt, block=block):
                return reader
        return None


def have_in_common(one: Prompt, other: Prompt, *, block: int) -> bool:
    is_in_both = block < min(len(one.hashes), len(other.hashes))
    return is_in_both and one.hashes[block] == other.hashes[block]
