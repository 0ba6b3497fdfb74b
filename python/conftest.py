"""Brings the library up to date. pytest runs this before tests/conftest.py, which imports p2pd and so loads it."""

import subprocess
from pathlib import Path

subprocess.run(["make", "--silent", "-C", Path(__file__).parents[1] / "native"], check=True)
