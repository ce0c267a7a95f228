"""Where the built-in specs and tuning records are: inside the package in a wheel, beside it in a checkout."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
_ROOT = _PACKAGE / "_shipped" if (_PACKAGE / "_shipped").is_dir() else _PACKAGE.parent

SPECS = _ROOT / "specs"
TUNING = _ROOT / "cache" / "tuning"
