# Each target does its own set-up, so any of them works on a fresh clone.

PYTHON ?= python3
TORCH := torch==2.13.0
BENCHMARKS := overhead gather minilm latency_target queue_depth sequences

export ORT_DISABLE_TELEMETRY := 1
export HF_HUB_DISABLE_TELEMETRY := 1
export PIP_DISABLE_PIP_VERSION_CHECK := 1

.PHONY: demo test test-frameworks browser lint bench soak families gpu-check
# Installs into one venv, and timings on shared cores, must not overlap.
.NOTPARALLEL:

demo: .venv/.demo-installed
	.venv/bin/greenroom demo

test: .venv/.dev-installed browser
	.venv/bin/python -m pytest --numprocesses 2 --dist loadfile

# The frameworks bring two hundred packages and pins of their own, so they stay out of .venv.
test-frameworks: .venv/.dev-installed .venv-frameworks/.installed
	.venv-frameworks/bin/python -m pytest -c /dev/null -p no:cacheprovider tests/frameworks/*.py

# For the dashboard's tests: the machine's Chromium, else Debian's, else Playwright's own.
browser: .venv/.dev-installed
	@command -v chromium >/dev/null \
		|| { [ "$$(id -u)" = 0 ] && apt-get update -qq && apt-get install -y -qq chromium >/dev/null; } \
		|| .venv/bin/playwright install chromium

lint: .venv/.dev-installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

bench: .venv-bench/.installed
	set -e; for name in $(BENCHMARKS); do .venv-bench/bin/python benchmarks/$$name.py; done

# Any other benchmark, by its name: bench-generation runs benchmarks/generation.py.
bench-%: benchmarks/%.py .venv/.dev-installed
	.venv/bin/python $<

soak: .venv/.dev-installed
	.venv/bin/python tests/simulation/soak.py

# Runs every causal architecture of transformers, and rewrites the list of those that are supported.
families: .venv/.dev-installed
	PYTHONPATH=tests .venv/bin/python -m generation.sweep

# No venv: this needs the machine's own CUDA build of PyTorch.
gpu-check:
	$(PYTHON) tests/cuda/gpu_check.py

# The rule is for pip, not the folder, so that a half-made venv is made again.
.venv/bin/pip .venv-bench/bin/pip .venv-frameworks/bin/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("greenroom needs Python 3.11 or later, not " + sys.version.split()[0] + ". Name another: make PYTHON=python3.11 ...")'
	$(PYTHON) -m venv $(@:/bin/pip=)

.venv/.demo-installed: pyproject.toml | .venv/bin/pip
	.venv/bin/python -m pip install -e '.[demo]'
	@touch $@

.venv/.dev-installed: pyproject.toml | .venv/bin/pip
	.venv/bin/python -m pip install '$(TORCH)' -e '.[dev]'
	@touch $@ .venv/.demo-installed

.venv-frameworks/.installed: tests/frameworks/requirements.txt | .venv-frameworks/bin/pip
	.venv-frameworks/bin/python -m pip install -r $<
	@touch $@

# The peers bring many packages and pins of their own, so they stay out of .venv.
.venv-bench/.installed: pyproject.toml benchmarks/requirements.txt | .venv-bench/bin/pip
	.venv-bench/bin/python -m pip install -r benchmarks/requirements.txt -e '.[demo]'
	@touch $@
