"""Who is asking, and who owns a tag or a module.

An owner is the operator, or the digest of an API key. What was stored with no key has the owner
`NOBODY`, and whoever may tag may change it.
"""

import msgspec

OPERATOR = "operator"
NOBODY = ""


class Caller(msgspec.Struct, frozen=True):
    owner: str = NOBODY  # of whatever this caller stores

    @property
    def is_admin(self) -> bool:
        return self.owner == OPERATOR

    @property
    def title(self) -> str:
        """For a tag's `updated_by`, which every client reads. A digest could give a key away."""
        return {OPERATOR: "admin", NOBODY: "anonymous"}.get(self.owner, "api-key")

    def may_change(self, owner: str) -> bool:
        return self.is_admin or owner in (NOBODY, self.owner)


ANONYMOUS, ADMIN = Caller(), Caller(OPERATOR)
