"""Formats that aren't read. They are known by their files' names, so that errors can name them."""

import re

from rwrl_data.formats.request import Request
from rwrl_data.support.errors import DataError

# A pattern of a file's or subfolder's name, what it shows, and what opens that. The first counts.
_SURE = (
    (r"ep_start_end_ids\.npy", "a CALVIN dataset", "NumPy"),
    (r"trajectory_im\d+\.h5|metadata_.*\+.*\.json", "a raw DROID recording", "h5py and PyAV"),
    (r"low_dim_obs\.pkl|all_variations|variation\d+", "an RLBench dataset", "RLBench"),
    (r"traj_group\d+|obs_dict\.pkl", "raw BridgeData", "its own scripts"),
    (
        r"dataset_dict\.json|data-\d+-of-\d+\.arrow",
        "a Hugging Face dataset",
        "the package datasets",
    ),
)
# These files may also lie beside a dataset.
_LIKELY = (
    (r".*\.lance|_versions", "a Lance dataset", "the package pylance"),
    (r".*\.mcap", "an MCAP recording", "the package mcap"),
    (r".*\.(bag|db3)", "a ROS bag", "the package rosbags"),
    (r".*\.rrd", "a Rerun recording", "the package rerun-sdk"),
    (r".*\.vla", "a RoboDM dataset", "the package robodm"),
    (r".*\d\.tar", "a WebDataset", "the package webdataset"),
    (r".*\.array_record(-.*)?", "an ArrayRecord dataset", "the package array-record"),
    (r".*\.(pkl|pickle)", "pickled, and pickles can run any code", "pickle, if you trust them"),
    (r".*\.(pt|pth)", "PyTorch's pickles", "torch.load(weights_only=True)"),
    (r".*\.parquet", "Parquet without LeRobot's meta/", "the package pyarrow"),
)


def refuse_foreign_format(request: Request, only_sure: bool = False) -> None:
    """For a path that no format reads. It returns if the files' names tell nothing."""
    for pattern, what, opener in _SURE if only_sure else (*_SURE, *_LIKELY):
        if found := next((x for x in request.files if re.fullmatch(pattern, x.name)), None):
            raise ForeignFormatError(
                f"{request.name} is {what} (it has {found.name}), which is not read. Open it with "
                f"{opener}, build an rd.Episode for each episode, and pass those to "
                "rd.save(episodes, FOLDER). Or subclass rd.Format, to read it in place."
            )


class ForeignFormatError(DataError, FileNotFoundError):
    """Also a `FileNotFoundError`, as for any folder without a dataset."""
