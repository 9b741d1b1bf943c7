"""Who may use a file or a folder, on a store that has owners and modes."""

from __future__ import annotations

import stat
from typing import Any, NamedTuple


class Access(NamedTuple):
    """A mode, with the group and the ACL that give its middle digit a meaning. None leaves one as it is."""

    mode: int
    group: int | str | None = None
    acl: tuple[Any, ...] | None = None  # in the back end's own form, and empty where there is no ACL

    @property
    def is_left_open(self) -> bool:
        """Whether all may read and not write. `mkdir` and `touch` leave that, so it shows no wish to share."""
        return bool(self.mode & stat.S_IROTH) and not self.mode & stat.S_IWOTH

    def closed(self) -> Access:
        """Give the access of the owner alone. The mode's middle digit also limits every entry of an ACL."""
        return Access(self.mode & ~(stat.S_IRWXG | stat.S_IRWXO))

    def for_another_group(self) -> Access:
        """Give the access in which the group has no more than everybody has."""
        of_everybody = (self.mode & stat.S_IRWXO) << 3
        return Access(self.mode & (~stat.S_IRWXG | of_everybody))


PRIVATE_FILE = Access(0o600)
PRIVATE_FOLDER = Access(0o700)


def closed_hdfs_acl(listed: tuple[str, ...]) -> list[str]:
    """Complete the entries that HDFS lists, which lack those in the mode, so that only the owner is let in as yet."""
    has_named_entries = any(not entry.startswith("default:") for entry in listed)
    return ["user::rwx", "mask::---" if has_named_entries else "group::---", "other::---", *listed]
