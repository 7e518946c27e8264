# Every target builds the environment that it needs, from Python and the pins in constraints/.
PYTHON ?= python3
# Reverb needs Python 3.11 and Acme 3.10, whatever the default is.
PYTHON_REVERB ?= $(shell .ci/find-python 3.11)
PYTHON_ACME ?= $(shell .ci/find-python 3.10)
PYTHON_LEROBOT ?= $(shell .ci/find-python 3.12)
PYTHON_NEWEST ?= $(shell .ci/find-python 3.13)
# pip knows the user's own indexes and certificates. UV=PATH installs with uv, which is faster.
INSTALL = $(if $(UV),$(UV) pip install --python $(@D),$(@D)/bin/python -m pip install)
# The processes of each target but `test`. With `make --jobs`, one spares a second round of imports.
WORKERS = 2
PYTEST = -m pytest --dist worksteal -n $(WORKERS) $(ARGS)
# The tests of bounds call the kernel directly, so they can't differ without it.
NUMPY_TESTS = tests/store tests/core tests/views tests/loading tests/replay tests/formats/test_d4rl.py \
	--ignore tests/store/test_kernel_bounds.py
# Reverb's TensorFlow lies between the oldest and the current one, so only its internals are in doubt.
REVERB_TESTS = tests/stacks/reverb tests/pipelines/test_drop_in.py \
	--deselect tests/pipelines/test_drop_in.py::test_map
# On the oldest stack: what depends on TensorFlow's version, and a sample of each layer.
TENSORFLOW_TESTS = tests/test_rwrl.py tests/test_examples.py tests/loading/test_decoding_loaders.py \
	$(addprefix tests/pipelines/test_,one_oracle.py sequences.py drop_in.py) \
	$(addprefix tests/pipelines/test_tf_dataset.py::test_,the_graph_holds_no_python_and_runs_in_a_function \
		the_order_is_the_same_with_1_thread_and_with_8 shapes_are_static_and_info_is_constant)
LAYER_TESTS = tests/core tests/views tests/cli tests/test_docstrings.py \
	$(addprefix tests/store/test_,frames.py kernel.py) \
	$(addprefix tests/formats/test_,contract.py images.py stored.py) \
	$(addprefix tests/replay/test_,buffer.py collector.py ring_table.py rollouts.py vector_conventions.py) \
	tests/environments/test_gymnasium_tasks.py tests/workflows/test_studies.py
# Packages are installed uncompiled. Unless Python may cache what it uses, each start takes seconds.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-twins test-sanitized test-reverb test-acme test-interop test-lerobot test-notebooks test-wheel test-bazel lint format bench clean
.DELETE_ON_ERROR:

demo: .venv/ready
	.venv/bin/rwrl-data demo $(ARGS)

test: override WORKERS = 2
test: .venv/ready
	.venv/bin/python $(PYTEST)

test-twins: .venv/ready
	RWRL_DATA_KERNEL=0 .venv/bin/python $(PYTEST) $(NUMPY_TESTS)

test-sanitized: .venv/ready
	.ci/test-sanitized -n $(WORKERS) $(ARGS)

test-reverb: .venv-reverb/ready
	.venv-reverb/bin/python $(PYTEST) --stack reverb $(REVERB_TESTS)

test-acme: .venv-acme/ready
	.venv-acme/bin/python $(PYTEST) --stack reverb --stack acme tests/stacks/acme \
		tests/stacks/reverb $(TENSORFLOW_TESTS) $(LAYER_TESTS)

test-interop: .venv-interop/ready .venv-s3/ready
	.venv-interop/bin/python $(PYTEST) --stack interop tests/stacks/interop

test-lerobot: .venv/ready .venv-lerobot/ready
	.venv/bin/python $(PYTEST) --stack lerobot tests/stacks/lerobot

test-notebooks: .venv-interop/ready .venv-acme/ready
	.venv-interop/bin/python -m pytest $(ARGS) tests/stacks/notebooks -k "not acme_stack"
	.venv-acme/bin/python -m pytest $(ARGS) tests/stacks/notebooks -k acme_stack

test-wheel:
	.ci/test-wheel $(PYTHON_NEWEST)

test-bazel: .venv/ready
	.ci/test-bazel $(ARGS)

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

format: .venv/ready
	.venv/bin/ruff format .
	.venv/bin/ruff check --fix .

bench: .venv-bench/ready .venv-acme/ready .venv-lerobot/ready
	.venv-bench/bin/python -m benchmarks $(ARGS)

clean:
	rm -rf .venv .venv-* rwrl_data/store/*.so

# $(call environment,PYTHON,EXTRAS), for a rule from a constraints file to FOLDER/ready.
# From Python 3.13 on, dm_control needs an install of its own: pyproject.toml says why.
define environment
	$(1) -m venv $(@D)
	$(INSTALL) --quiet --no-compile --constraint $< --editable ".[$(2)]"
	$(INSTALL) --quiet --no-compile --constraint $< --no-deps dm-control
	touch $@
endef
comma := ,
BUILT_FROM = pyproject.toml build_kernel.py rwrl_data/store/_kernel.c

.venv/ready: constraints/current.txt $(BUILT_FROM)
	$(call environment,$(PYTHON),test$(comma)lint)

.venv-interop/ready: constraints/current.txt $(BUILT_FROM)
	$(call environment,$(PYTHON),test$(comma)interop$(comma)minari$(comma)rlds$(comma)notebooks)

# A real S3 server.
.venv-s3/ready:
	rm -rf $(@D)
	micromamba create --yes --quiet --prefix $(abspath $(@D)) --channel conda-forge seaweedfs=4.18
	touch $@

.venv-bench/ready: .venv-bench.txt $(BUILT_FROM)
	$(call environment,$(PYTHON),bench)

.INTERMEDIATE: .venv-bench.txt
.venv-bench.txt: constraints/current.txt
	grep -v '^torch==' $< > $@

# LeRobot's pins exclude ours, so it runs in processes of its own. Its torchcodec needs ffmpeg.
.venv-lerobot/ready: constraints/lerobot.txt
	$(PYTHON_LEROBOT) -m venv $(@D)
	$(INSTALL) --quiet --no-compile --constraint $< "lerobot[dataset]"
	touch $@

.venv-reverb/ready: constraints/reverb.txt $(BUILT_FROM)
	$(call environment,$(PYTHON_REVERB),test$(comma)reverb)

.venv-acme/ready: constraints/acme.txt $(BUILT_FROM)
	$(call environment,$(PYTHON_ACME),test$(comma)acme$(comma)notebooks)
