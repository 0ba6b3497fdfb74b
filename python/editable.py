"""Keeps an editable install from loading a library that is older than its sources. Other installs lack this file."""

import glob
import os
import sys
from importlib.machinery import PathFinder


class StaleLibraryCheck:
    """A finder that finds nothing. It only looks at the package that is about to be imported."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name != "p2pd" or os.environ.get("P2PD_LIBRARY"):
            return
        spec = PathFinder.find_spec(name)
        if spec is None or spec.origin is None:
            return

        package = os.path.dirname(spec.origin)
        checkout = os.path.normpath(os.path.join(package, "..", "..", ".."))
        library = os.path.join(package, "libp2pd.so")
        built = os.path.getmtime(library) if os.path.exists(library) else 0
        for folder in ("src", "include"):
            for source in glob.glob(os.path.join(glob.escape(checkout), "native", folder, "*.[ch]")):
                if os.path.getmtime(source) > built:
                    raise ImportError(f"{source} has changed: run `make native` in {checkout}, or install it again")


def install() -> None:
    sys.meta_path.insert(0, StaleLibraryCheck())
