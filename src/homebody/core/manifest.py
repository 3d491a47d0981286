"""What an app declares about itself. The device holds the app to it."""

from typing import Annotated

import msgspec

from homebody.core.formats import Name, Record

Function = Annotated[str, msgspec.Meta(pattern=r"\A[A-Za-z_][A-Za-z0-9_]{0,63}\Z")]


class Task(Record, frozen=True):
    """A function of the app whose result may be summed over devices."""

    function: Function
    # The device waits this long whatever the function does, so its running time stays secret.
    seconds: Annotated[float, msgspec.Meta(gt=0, le=600)] = 2.0


class Manifest(Record, frozen=True):
    name: Name
    version: Annotated[int, msgspec.Meta(ge=1, le=2**53)]
    tasks: dict[Name, Task] = {}  # noqa: RUF012 - msgspec copies the default
