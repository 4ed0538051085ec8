"""The rules for what stands between commas: the items of arrays, and the members of objects."""

from vllm_aici.generation.schema.rules import Alternative, Repeated, Rules

Member = tuple[str, bool]  # the rule for a key and its value, and whether it is required


class Lists:
    def __init__(self, rules: Rules, comma: str) -> None:
        self._rules = rules
        self._comma = comma

    def more(self, item: str, least: int = 0, most: int | None = None) -> Repeated:
        return Repeated(self._rules.add([self._comma, item]), least, most)

    def run(self, item: str, least: int, most: int | None) -> str:
        """One or more of `item`, between commas."""
        if most is not None and most < 1:
            return self._rules.add()
        more = self.more(item, max(0, least - 1), None if most is None else most - 1)
        return self._rules.add([item, more])

    def in_order(self, members: list[Member]) -> Member:
        """One or more of `members`. It goes by halves, as llguidance recurses along a chain."""
        if len(members) == 1:
            return members[0]
        half = len(members) // 2
        (left, needs_left), (right, needs_right) = map(
            self.in_order, (members[:half], members[half:])
        )
        rule = self._rules.add([left, self._comma, right])
        for alone, needs_other in (left, needs_right), (right, needs_left):
            if not needs_other:
                self._rules.extend(rule, [alone])
        return rule, needs_left or needs_right

    def unordered(self, members: list[Member], free: str) -> Member:
        """One or more members, named or free, in any order. There is a rule for each subset."""
        rules = [self._rules.add() for _ in range(1 << len(members))]
        needed = sum(is_required << n for n, (_, is_required) in enumerate(members))
        for written, rule in enumerate(rules):
            steps = [(member, written | 1 << n) for n, (member, _) in enumerate(members)]
            for member, after in [(free, written), *(s for s in steps if s[1] != written)]:
                self._rules.extend(rule, [member, self._comma, rules[after]])
                if after & needed == needed:
                    self._rules.extend(rule, [member])
        return rules[0], bool(needed)

    def counted(self, members: list[Member], free: str, least: int, most: int | None) -> str:
        """From `least` to `most` members: the named ones in order, and then any that are free."""
        top = min(len(members), least if most is None else most)
        counts = range(top + 1)
        # For each count of members so far, the rule for the rest of the object.
        rests = [self.run(free, least - n, None if most is None else most - n) for n in counts]
        may_end = True
        for member, is_required in reversed(members):
            later, rests = rests, []
            for count in counts:
                options: list[Alternative] = [] if is_required else [[later[count]]]
                if count != most:
                    options.append([member, self._comma, later[min(count + 1, top)]])
                    options += [[member]] if may_end and count + 1 >= least else []
                rests.append(self._rules.add(*options))
            may_end &= not is_required
        return rests[0]
