# Each target sets up what it needs. Pass a command's flags as ARGS: make train ARGS="--steps 50".
PYTHON ?= python3
ARGS ?=
# CMake settings, such as WARPSMITH_CUDA=OFF.
DEFINES ?=

VENV := .venv
BUILD := build/dev
NEWEST := build/newest
NEWEST_TESTS := tests/hf tests/clients tests/liger/test_entry_points.py tests/liger/test_trainers.py
BIN := $(CURDIR)/$(VENV)/bin
NATIVE_SOURCES := $(shell find CMakeLists.txt cmake include src tests/cpp examples/cpp examples/plugins/CMakeLists.txt) $(wildcard examples/plugins/*.cpp)
export PATH := $(BIN):$(PATH)

.PHONY: train test test-newest bench lint build lock clean FORCE

train: build
	"$(BIN)/warpsmith" train $(ARGS)

test: build
	@test -x $(BUILD)/tests/cpp/warpsmith_tests || echo "The C++ unit tests are left out: install GoogleTest and GoogleMock, then make clean."
	"$(BIN)/ctest" --test-dir $(BUILD) --output-on-failure
	"$(BIN)/pytest" -q -n auto --maxprocesses 8 --dist loadgroup $(ARGS)

# The newest transformers and its clients, in an environment that takes everything else from the pinned one.
SITE_PACKAGES := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
test-newest: build
	"$(BIN)/python" -m venv --without-pip $(NEWEST)
	echo "import site; site.addsitedir('$$("$(BIN)/python" $(SITE_PACKAGES))')" \
		> "$$($(NEWEST)/bin/python $(SITE_PACKAGES))/pinned.pth"
	$(NEWEST)/bin/python -m pip install --quiet --no-compile --upgrade transformers accelerate peft trl
	$(NEWEST)/bin/python -m pip freeze --local
	$(NEWEST)/bin/python -m pytest -q -n auto --maxprocesses 8 --dist loadgroup $(NEWEST_TESTS) \
		-k "not (compile or pretrained or 16_bits)" $(ARGS)

bench: build
	"$(BIN)/warpsmith" bench $(ARGS)

lint: build
	tools/lint $(BUILD)

build: $(VENV)/.built

$(VENV)/.requirements: requirements-dev.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "warpsmith needs Python 3.11 or later: make PYTHON=...")'
	$(PYTHON) -m venv $(VENV)
	"$(BIN)/pip" install --quiet --no-compile --requirement requirements-dev.txt
	touch $@

# Changes only when DEFINES does.
$(BUILD).defines: FORCE
	@mkdir -p $(@D); echo '$(DEFINES)' | cmp -s - $@ || { echo '$(DEFINES)' > $@; rm -rf $(BUILD); }

$(VENV)/.built: $(VENV)/.requirements $(BUILD).defines pyproject.toml $(NATIVE_SOURCES)
	@echo "Compiling. The GPU kernels take a few minutes the first time."
	"$(BIN)/pip" install --quiet --no-build-isolation --no-deps --editable . --config-settings build-dir=$(BUILD) \
		$(addprefix --config-settings cmake.define.,WARPSMITH_TESTS=ON $(DEFINES))
	"$(BIN)/warpsmith" info
	touch $@

# Needs uv.
lock:
	uv pip compile --universal --python-version 3.11 --group dev pyproject.toml --no-header --no-annotate \
		--output-file requirements-dev.txt

clean:
	rm -rf build
