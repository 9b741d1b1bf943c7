# `make demo` and `make test` work from a fresh clone. Choose the interpreter with PYTHON=python3.12.
PYTHON ?= python3
# gpu-check builds nothing. It uses .venv if that has been built, and otherwise the machine's own Python.
CHECK_PYTHON = $(if $(and $(filter file,$(origin PYTHON)),$(wildcard .venv/stamp)),.venv/bin/python,$(PYTHON))

PYTEST = .venv/bin/pytest -m "not gpu and not cluster" -n 2 --dist loadgroup --no-loadscope-reorder

.PHONY: demo env test test-fast test-cluster test-gpu gpu-check gpu-wheels check lock release-fixtures cluster cluster-stop

demo: env
	@.venv/bin/sparkdl-sync demo

env:
	@sh deploy/build-env.sh "$(PYTHON)"

test: check
	$(PYTEST) $(ARGS)

test-fast: check
	$(PYTEST) --ignore tests/integration $(ARGS)

# The slowest tests of clusters, one at a time. They need root, Kerberos, iproute2 and micromamba.
test-cluster: env
	CI=1 .venv/bin/pytest -m cluster $(ARGS)

test-gpu: env
	.venv/bin/pytest -m gpu $(ARGS)

gpu-check:
	@$(CHECK_PYTHON) -m benchmarks.gpu_check --device $(or $(DEVICE),cuda) --out "$(or $(OUT),.)" $(if $(ONLY),--only $(ONLY))

gpu-wheels:
	@$(CHECK_PYTHON) -m benchmarks.gpu_check.wheels --python $(or $(GPU_PYTHON),3.12)

check: env
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

# Run after changing the dependencies in pyproject.toml or requirements/*.in.
lock:
	.venv/bin/uv pip compile -q --universal --python-version 3.11 --no-header --no-annotate pyproject.toml --group dev -o requirements/main.txt
	.venv/bin/uv pip compile -q --universal --python-version 3.11 --no-header --no-annotate requirements/petastorm.in -o requirements/petastorm.txt
	.venv/bin/uv pip compile -q --universal --python-version 3.11 --no-header --no-annotate requirements/notebook.in -c requirements/main.txt -o requirements/notebook.txt
	.venv/bin/uv pip compile -q --python-version 3.11 --no-header --no-annotate requirements/loaders.in -o requirements/loaders.txt
	.venv/bin/uv pip compile -q --python-version 3.11 --no-header --no-annotate requirements/trees.in -c requirements/main.txt -o requirements/trees.txt
	.venv/bin/uv pip compile -q --python-version 3.11 --no-header --no-annotate --no-deps requirements/streaming.in -o requirements/streaming.txt
	.venv/bin/uv pip compile -q --python-version 3.11 --no-header --no-annotate --no-deps requirements/trl.in -o requirements/trl.txt

# Run once for each release. The tests then hold every later commit to what that one stored and offered.
release-fixtures: env
	.venv/bin/python -m tests.release.make "$(or $(COMMIT),$(error Give the release's commit, as COMMIT=v1.0))"

cluster: env
	@.venv/bin/python -m deploy.testcluster start

cluster-stop:
	@.venv/bin/python -m deploy.testcluster stop
