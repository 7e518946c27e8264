"""What must hold for any bytes: a reader returns something usable, or raises a `DataError`.

fuzz/ drives these with atheris, and test_faults.py with seeded mutations.
"""

import contextlib
import gzip
import io
from pathlib import Path

from fsspec.implementations.memory import MemoryFileSystem

from rwrl_data.core.episodes import Episodes
from rwrl_data.files.locations import Location
from rwrl_data.files.tfrecord.example import decode_example, encode_example
from rwrl_data.files.tfrecord.records import RecordFile, write_record
from rwrl_data.formats.rwrl.manifest import MANIFEST, Manifest
from rwrl_data.formats.rwrl.record import RecordCodec
from rwrl_data.store.packing import Packer
from rwrl_data.support.errors import DataError
from rwrl_data.support.json_values import to_json

STORED = Path(__file__).parents[1] / "stored"
_FILE = Location(MemoryFileSystem(), "/fuzzed")


def _opened(content):
    _FILE.filesystem.pipe_file(_FILE.path, content)
    return RecordFile(_FILE)


def _records_of(folder):
    with _opened(b"".join(x.read_bytes() for x in sorted(folder.glob("episodes*")))) as file:
        return list(file)


_MANIFESTS = [(STORED / name / MANIFEST).read_bytes() for name in ("dataset", "buffer")]
_MANIFEST = Manifest.decode(_MANIFESTS[0], MANIFEST)
_RECORDS, _BUFFER_RECORDS = _records_of(STORED / "dataset"), _records_of(STORED / "buffer")
_SHARD = (STORED / "buffer/episodes.tfrecord-00000-of-00001").read_bytes()


def records(content):
    with contextlib.suppress(DataError), _opened(content) as file:
        file.skip_to_end()
    faults, again = [], io.BytesIO()
    with _opened(content) as file:
        for record in file.records(faults.append):
            write_record(again, record)
    assert all(", record " in str(fault) for fault in faults)
    if not faults and not file.gzipped:
        assert again.getvalue() == content


def example(content):
    try:
        features = decode_example(content)
    except DataError:
        return
    encoded = encode_example(features)
    assert encode_example(decode_example(encoded)) == encoded
    with contextlib.suppress(DataError):
        _use(RecordCodec.inferred(features), features, None)
    for entry in (None, *_MANIFEST.entries):
        with contextlib.suppress(DataError):
            _use(RecordCodec(_MANIFEST.layout), features, entry)


def manifest(content):
    try:
        decoded = Manifest.decode(content, MANIFEST)
    except DataError as error:
        assert MANIFEST in str(error)
        return
    to_json(decoded.metadata, "metadata")
    for record, entry in zip(_RECORDS, decoded.entries or [None], strict=False):
        with contextlib.suppress(DataError):
            _use(RecordCodec(decoded.layout), decode_example(record), entry)


def _use(codec, features, entry):
    leaves, entry = codec.decode(features, entry)
    packer = Packer(codec.layout)
    packer.append(leaves, entry)
    assert len(Episodes(packer.finish())[0]) == entry.length


# Each target, and the sound inputs from which mutation starts.
TARGETS = {
    "records": (records, [_SHARD, gzip.compress(_SHARD, mtime=0)]),
    "example": (example, _RECORDS + _BUFFER_RECORDS),
    "manifest": (manifest, _MANIFESTS),
}
