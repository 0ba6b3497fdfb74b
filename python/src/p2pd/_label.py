"""What a rank tells its daemon about itself, so that `p2pd status` can explain the group in the program's own words."""

import json
from typing import NamedTuple

# The daemon keeps no more than this of any text.
_MAX_TEXT = 1 << 10


class Label(NamedTuple):
    description: str = ""  # what the group is for
    family: str = ""  # shared by groups that do one job together, which status shows as one
    roles: tuple[str, ...] = ()  # a name for each rank, such as "worker 2"
    standby: bool = False  # this rank posts its receives ahead of need, so one with no message yet is not a wait

    def encode(self) -> bytes:
        short = self._replace(description=self.description[:_MAX_TEXT], family=self.family[:_MAX_TEXT])
        return json.dumps(short._asdict()).encode()


NO_LABEL = Label()
