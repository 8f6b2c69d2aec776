PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)
INSTALLED := .venv/.installed

.PHONY: demo lab test quick lint export drift bench bench-pack bench-gpu

$(INSTALLED): pyproject.toml settings.ini
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

demo: $(INSTALLED)  ## Train on the bundled sample with two ranks, or on the GPU if there is just one
	$(BIN)/papermill nbs/train.ipynb out.ipynb -p gpus $$($(BIN)/python -c "import torch; print(1 if torch.cuda.device_count() == 1 else 2)")
	@$(BIN)/python -c "import nbformat; print(nbformat.read('out.ipynb', 4).cells[-1].outputs[0].text, end='')"
	@echo "The report is in $(CURDIR)/out.ipynb. Open it with: make lab"

lab: $(INSTALLED)
	$(BIN)/jupyter lab

# Two processes of one thread each get through the tests faster than one of two threads.
test: $(INSTALLED)  ## Every test, then every source notebook and tutorial
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile
	OMP_NUM_THREADS=1 $(BIN)/nbdev-test --n-workers 2

quick: $(INSTALLED)  ## The tests that start no other process
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 -m 'not slow'

# DATA holds cifar10/ and flowers/. ARGS goes to benchmarks/suite.py, as in ARGS='--only training'.
DATA ?= data
bench: $(INSTALLED)  ## Every feature beside its fastest peer, on the CPU
	@$(BIN)/python benchmarks/suite.py cpu $(DATA) $(ARGS)

# For a GPU machine with no network: `make bench-pack DATA=folder` here, copy the checkout, and `make bench-gpu` there.
bench-pack: $(INSTALLED)  ## The wheels and images that bench-gpu needs, in under 60 MB
	@$(BIN)/python benchmarks/offline.py pack $(DATA) bench-pack $(ARGS)

ifneq ($(and $(wildcard bench-pack),$(filter file,$(origin DATA))),)
bench-gpu:  ## The gpu tests and the GPU table, in ten minutes: from the pack, unless DATA is given
	@$(PYTHON) benchmarks/offline.py run bench-pack $(ARGS)
else
bench-gpu: $(INSTALLED)
	@$(BIN)/python benchmarks/suite.py gpu $(DATA) $(ARGS)
endif

lint: $(INSTALLED) drift
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# nbdev leaves behind the module of a notebook that is gone, so everything generated is deleted first.
export: $(INSTALLED)  ## Write sslnb/ from the notebooks
	$(BIN)/ruff format --quiet nbs
	$(BIN)/nbdev-clean
	find sslnb -name '*.py' -delete
	$(BIN)/nbdev-export
	$(BIN)/python docs/settings.py

drift: $(INSTALLED)  ## Fail unless sslnb/ is exactly what the notebooks export
	@set -e; copy=$$(mktemp -d); trap 'rm -rf "$$copy"' EXIT; \
	cp -R nbs pyproject.toml "$$copy"; (cd "$$copy" && $(CURDIR)/$(BIN)/nbdev-export); \
	diff -r -x __pycache__ -x '*.js' -x '*.css' sslnb "$$copy/sslnb" || { echo "Run: make export"; exit 1; }
