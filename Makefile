PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: demo test test-quality test-slow test-gpu lint install

demo: install
	$(BIN)/podia adapt "a horse" --preset mini --fast --out podia-out
	@echo
	@echo 'Open podia-out/report.html in a browser. Then, after `source .venv/bin/activate`, try:'
	@echo '  podia mesh podia-out/generator --texture --out meshes'
	@echo '  podia adapt "an elephant" --preset mini --fast --out elephant'
	@echo '  podia adapt "a cat" --preset photos --dataset YOUR_PHOTOS --out cats'

test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

test-quality: install
	$(BIN)/pytest -m quality

test-slow: install
	$(BIN)/pytest -m slow

test-gpu: install
	PODIA_TEST_GPU=1 $(BIN)/pytest tests/test_kernels.py tests/test_gpu.py

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	@echo "Installing into .venv, which takes a few minutes and about 7 GB"
	@$(PYTHON) -m venv .venv
	@$(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable ".[dev,dask,s3]"
	@touch $@
