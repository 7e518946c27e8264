import rwrl_data as rd
from tests.support import run_python


def test_the_numpy_path_loads_no_heavy_package(tmp_path):
    code = """
import sys, numpy as np, rwrl_data as rd
from rwrl_data import rwrl
from rwrl_data.cli.main import main
heavy = {"tensorflow", "mujoco", "dm_control", "torch", "jax", "reverb", "matplotlib"}
assert not (heavy | {"dm_env", "tree"}) & set(sys.modules)
rd.save([rd.Episode(np.zeros((3, 2)), np.zeros(2), [1, 2], [1, 1])], sys.argv[1])
episodes = rd.load(sys.argv[1])
episodes.spec, next(rd.batches(rd.windows(episodes, 2), 4)), main(["inspect", sys.argv[1]])
print(sorted(heavy & set(sys.modules)))
"""
    assert run_python(code, tmp_path / "data").endswith("[]")


def test_every_public_name_is_documented_in_place():
    assert all(getattr(rd, name).__doc__ for name in rd.__all__)
    assert not hasattr(rd, "no_such_name")
