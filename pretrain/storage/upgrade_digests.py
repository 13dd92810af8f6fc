"""Part of `upgrade`: recognises the digests that earlier releases stored."""

import hashlib
from pathlib import Path

from backbones.model_folder import ModelFolder, file_digest
from pretrain.planning.spec import RunSpec

SAMPLED_DIGITS = 12
SAMPLE_BYTES = 1 << 20


def matches_sampled_digest(files: list[Path], stored: str) -> bool:
    """Return whether `stored` is an earlier release's digest of samples of these files."""
    if len(stored) != SAMPLED_DIGITS:
        return False
    digest = hashlib.sha256()
    for file in filter(Path.is_file, files):
        with file.open("rb") as stream:
            for share in (0, 0.5, 0.9):
                stream.seek(int(share * file.stat().st_size))
                digest.update(stream.read(SAMPLE_BYTES))
    return digest.hexdigest().startswith(stored)


def matches_model_digest(folder: Path, stored: str) -> bool:
    """Return whether `stored` is an earlier release's digest of this starting model."""
    patterns = ("*config.json", "*.safetensors", "*.bin")
    files = sorted(file for pattern in patterns for file in folder.glob(pattern))
    return matches_sampled_digest(files, stored)


def teacher_digests(spec: RunSpec, teacher: ModelFolder) -> RunSpec:
    """Return the spec with the teacher's current digest in place of that of its weights alone."""
    weights = [file for file in teacher.weight_files if file.suffix != ".json"]
    earlier = hashlib.sha256(b"".join(map(file_digest, weights))).hexdigest()
    upgraded = {
        name: task.replace(digest=task.digest.replace(earlier, teacher.digest))
        for name, task in spec.tasks.items()
        if task.digest and earlier in task.digest
    }
    return spec.replace(tasks=spec.tasks | upgraded)
