"""Images that `ctr images import` reads, put together with no registry and no container engine."""

import hashlib
import io
import json
import platform
import tarfile
from pathlib import Path

ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]


def save(archive, name, config, files=None, links=None):
    """Write an image of one layer. `files` and `links` map paths in the image to sources and to link targets."""
    layer = io.BytesIO()
    with tarfile.open(fileobj=layer, mode="w", dereference=True) as tar:
        for path, source in (files or {}).items():
            tar.add(source, path)
        for path, target in (links or {}).items():
            link = tarfile.TarInfo(path.lstrip("/"))
            link.type = tarfile.SYMTYPE
            link.linkname = target
            tar.addfile(link)

    digest = hashlib.sha256(layer.getvalue()).hexdigest()
    rootfs = {"type": "layers", "diff_ids": [f"sha256:{digest}"]}
    description = {"architecture": ARCHITECTURE, "os": "linux", "config": config, "rootfs": rootfs}
    manifest = [{"Config": "config.json", "RepoTags": [name], "Layers": ["layer.tar"]}]
    parts = {
        "layer.tar": layer.getvalue(),
        "config.json": json.dumps(description).encode(),
        "manifest.json": json.dumps(manifest).encode(),
    }
    with tarfile.open(archive, "w") as tar:
        for path, content in parts.items():
            entry = tarfile.TarInfo(path)
            entry.size = len(content)
            tar.addfile(entry, io.BytesIO(content))


def build(archive, name, dockerfile, context):
    """Follow a Dockerfile that starts from scratch and runs nothing. `context` maps the names it copies to files."""
    config = {}
    files = {}
    for line in Path(dockerfile).read_text().replace("${TARGETARCH}", ARCHITECTURE).splitlines():
        instruction, _, rest = line.partition(" ")
        if instruction == "COPY":
            *_, source, path = rest.split()
            files[path] = context[source]
        elif instruction == "USER":
            config["User"] = rest
        elif instruction == "ENV":
            config["Env"] = rest.split()
        elif instruction in ("ENTRYPOINT", "CMD"):
            config[instruction.capitalize()] = json.loads(rest)
        else:
            assert line == "FROM scratch" or instruction in ("#", "ARG", "EXPOSE"), line
    save(archive, name, config, files)
