"""seed.py FOLDER: writes the shared vectors into the corpus of each fuzzer."""

import json
import sys
from pathlib import Path

LENGTH_SIZE = 4

vectors = json.loads((Path(__file__).parents[2] / "testdata" / "socket-v2.json").read_text())
for name, text in vectors.items():
    data = bytes.fromhex(text)
    if name.startswith("description"):
        path = Path(sys.argv[1], "descriptions", name)
    else:
        path = Path(sys.argv[1], "frames", name)
        data = data[LENGTH_SIZE:]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
