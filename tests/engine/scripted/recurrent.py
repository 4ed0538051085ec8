"""Stands in for recurrent layers. A block holds one state, which is the tokens that it has read."""


class ScriptedStates:
    def __init__(self, slots, groups):
        self._slots = slots
        self._sizes = {i: size for i, (size, _, first_read) in enumerate(groups) if not first_read}

    def check(self, row):
        """Every request of a pass reads its state before any of them writes one."""
        # After drafts the state lies in scratch blocks, in a place that only the worker knows.
        if row.computed and not row.had_drafts:
            for slot in self._slots_at(row, row.computed):
                wanted = bytes(row.tokens[: row.computed])
                assert self._slots.get(slot) == wanted, f"wrong state at position {row.computed}"

    def write(self, row, end, has_drafts):
        row.had_drafts = has_drafts
        for slot in self._slots_at(row, end):
            self._slots[slot] = None if has_drafts else bytes(row.tokens[:end])

    def write_checkpoints(self, checkpoints, rows):
        """Some kernels also save a state from the middle of a prefill chunk."""
        for of_group in checkpoints.values():
            for request_id, (offset, block) in of_group.items():
                row = rows[request_id]
                self._slots[block, 0] = bytes(row.tokens[: row.computed + offset])

    def accept(self, row, before):
        """If the accepted drafts complete a block, that block gets the state at its end."""
        for group, size in self._sizes.items() if row.had_drafts else ():
            if (end := row.computed - row.computed % size) >= before:
                self._slots[row.blocks[group][end // size - 1], 0] = bytes(row.tokens[:end])

    def _slots_at(self, row, position):
        return [(row.blocks[i][(position - 1) // size], 0) for i, size in self._sizes.items()]
