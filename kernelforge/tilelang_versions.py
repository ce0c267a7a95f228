"""The versions of TileLang that kernelforge is tested with. A later one is tried, and an earlier one is refused."""

import re

#: The version that the built-in ops need, and the oldest for anything else.
TILELANG, OLDEST_TILELANG = "0.1.16", "0.1.12"
INSTALL = "install it with `pip install 'kernelforge-aot[compiler]'`"


def refusal(doing: str, found: str, least: str = OLDEST_TILELANG) -> str | None:
    """Why the version that was found will not do, if it is too old."""
    numbers = [[int(number) for number in re.findall(r"\d+", version)[:3]] for version in (found, least)]
    return f"{doing} needs TileLang {least}, and this is {found}" if numbers[0] < numbers[1] else None
