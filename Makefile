# Every target builds the environment that it needs, from Python and the pins in constraints/.
PYTHON ?= python3

.PHONY: demo test lint format bench clean
.DELETE_ON_ERROR:

demo: .venv/ready
	.venv/bin/rwrl-data demo $(ARGS)

test: .venv/ready
	.venv/bin/python -m pytest -n 2 $(ARGS)

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

format: .venv/ready
	.venv/bin/ruff format .
	.venv/bin/ruff check --fix .

bench: .venv-interop/ready
	.venv-interop/bin/python -m benchmarks $(ARGS)

clean:
	rm -rf .venv .venv-*

# $(call environment,PYTHON,EXTRAS), for a rule from a constraints file to FOLDER/ready.
define environment
	$(1) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --no-compile --constraint $< --editable ".[$(2)]"
	touch $@
endef
comma := ,

.venv/ready: constraints/current.txt pyproject.toml
	$(call environment,$(PYTHON),test$(comma)lint)

.venv-interop/ready: constraints/current.txt pyproject.toml
	$(call environment,$(PYTHON),test$(comma)interop)
