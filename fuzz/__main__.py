"""python -m fuzz {records,example,manifest} [libFuzzer's options]. It needs atheris."""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(
    include=["rwrl_data.support", "rwrl_data.core", "rwrl_data.formats"]
):
    from tests.formats.fuzz_targets import TARGETS

if len(sys.argv) < 2 or sys.argv[1] not in TARGETS:
    sys.exit(__doc__)
target, seeds = TARGETS[sys.argv[1]]
folder = Path(tempfile.mkdtemp(prefix="fuzz-"))  # It is kept, since findings are written there.
(corpus := folder / "corpus").mkdir()
for number, seed in enumerate(seeds):
    (corpus / str(number)).write_bytes(seed)
options = ["-max_total_time=25", "-timeout=5", f"-artifact_prefix={folder}/", *sys.argv[2:]]
atheris.Setup([sys.argv[0], *options, str(corpus)], target)
atheris.Fuzz()
