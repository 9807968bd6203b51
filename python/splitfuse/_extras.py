"""Says what to install when an optional dependency is missing."""

from importlib.util import find_spec


def require(extra: str, *modules: str) -> None:
    """Raises a one-line ImportError unless all of `modules` are installed. Imports none of them."""
    missing = [module for module in modules if find_spec(module) is None]
    if missing:
        raise ModuleNotFoundError(
            f"this part of splitfuse needs {', '.join(missing)}: pip install 'splitfuse[{extra}]'",
            name=missing[0],
        )
