# Each target sets up what it needs. Pass a command's flags as ARGS: make train ARGS="--steps 50".
PYTHON ?= python3
ARGS ?=
# CMake settings, such as WARPSMITH_CUDA=OFF.
DEFINES ?=

VENV := .venv
BUILD := build/dev
SANITIZED := build/sanitized
INSTALLED := build/installed
BIN := $(CURDIR)/$(VENV)/bin
NATIVE_SOURCES := $(shell find CMakeLists.txt cmake include src tests/cpp examples/cpp examples/plugins/CMakeLists.txt) $(wildcard examples/plugins/*.cpp)
export PATH := $(BIN):$(PATH)
# Packages are installed with no bytecode, so this would have every process compile PyTorch again.
unexport PYTHONDONTWRITEBYTECODE
PYTEST := -m pytest -q -n auto --maxprocesses 8 --dist loadgroup
SITE_PACKAGES := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
PIP_BUILD := --quiet --no-build-isolation --no-deps --config-settings build-dir=$(BUILD) \
	$(addprefix --config-settings cmake.define.,WARPSMITH_TESTS=ON $(DEFINES))

.PHONY: train test test-sanitized test-installed cards bench lint build sanitized lock clean FORCE

train: build
	"$(BIN)/warpsmith" train $(ARGS)

test: build
	@test -x $(BUILD)/tests/cpp/warpsmith_tests || echo "The C++ unit tests are left out: install GoogleTest and GoogleMock, then make clean."
	"$(BIN)/ctest" --test-dir $(BUILD) --output-on-failure
	"$(BIN)/python" $(PYTEST) $(ARGS)

# The sanitized library, loaded first, stands in for the installed one. Python never frees all that it allocates.
RUNTIMES = $(foreach name,libasan.so libstdc++.so,$(shell $(CXX) -print-file-name=$(name)))
SANITIZED_PYTHON = LD_PRELOAD="$(RUNTIMES) $(CURDIR)/$(SANITIZED)/libwarpsmith.so" \
	ASAN_OPTIONS=detect_leaks=0:malloc_context_size=0 OMP_NUM_THREADS=1 "$(BIN)/python"
# Named, since collecting the others would import transformers and its clients under the sanitizers.
SANITIZER_TESTS = $(shell grep -rl --include="test_*.py" mark.sanitizer tests)
test-sanitized: build sanitized
	"$(BIN)/ctest" --test-dir $(SANITIZED) --output-on-failure --no-tests=error
	$(SANITIZED_PYTHON) -m warpsmith selftest --device cpu --no-fences
	$(SANITIZED_PYTHON) -m pytest -q --capture=sys -m sanitizer -k "not (cuda or sm90)" $(SANITIZER_TESTS) $(ARGS)

# This build, installed: by CMake for a separate project, and as a wheel. tools/release does the rest of it.
test-installed: build
	rm -rf $(INSTALLED)
	"$(BIN)/cmake" --install $(BUILD) --prefix $(INSTALLED)/prefix
	"$(BIN)/cmake" -S examples/cpp -B $(INSTALLED)/examples -G Ninja -DCMAKE_PREFIX_PATH="$(CURDIR)/$(INSTALLED)/prefix"
	"$(BIN)/cmake" --build $(INSTALLED)/examples
	"$(BIN)/ctest" --test-dir $(INSTALLED)/examples --output-on-failure --no-tests=error
	"$(BIN)/pip" wheel $(PIP_BUILD) --wheel-dir $(INSTALLED) .
	"$(BIN)/python" -m venv --without-pip $(INSTALLED)/env
	"$(BIN)/python" $(SITE_PACKAGES) > "$$($(INSTALLED)/env/bin/python $(SITE_PACKAGES))/pinned.pth"
	$(INSTALLED)/env/bin/python -m pip install --quiet --no-deps --ignore-installed $(INSTALLED)/*.whl
	tools/check-install $(INSTALLED)/env --cases 100

# The portable kernels on other cards: from the library's PTX, and from source.
cards: build
	"$(BIN)/python" tools/wgmma_hazards.py $(BUILD)/libwarpsmith.so
	"$(BIN)/python" tools/cards.py $(BUILD)/libwarpsmith.so $(ARGS)
	"$(BIN)/python" tools/cards.py $$(find src -name '*.cu' -not -path '*/sm90/*') $(ARGS)

bench: build
	"$(BIN)/warpsmith" bench $(ARGS)

lint: $(VENV)/.requirements
	tools/lint

build: $(VENV)/.built

# The cpu backend, as a machine with no nvcc builds it.
sanitized: $(VENV)/.cmake
	"$(BIN)/cmake" -S . -B $(SANITIZED) -G Ninja --log-level=ERROR \
		$(addprefix -DWARPSMITH_,CUDA=OFF SANITIZE=ON TESTS=ON WERROR=ON)
	MAKEFLAGS= "$(BIN)/cmake" --build $(SANITIZED)

# On their own, so that C++ can compile while PyTorch downloads.
$(VENV)/.cmake: requirements-dev.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "warpsmith needs Python 3.11 or later: make PYTHON=...")'
	$(PYTHON) -m venv $(VENV)
	"$(BIN)/pip" install --quiet --constraint requirements-dev.txt cmake ninja
	touch $@

$(VENV)/.requirements: $(VENV)/.cmake
	"$(BIN)/pip" install --quiet --no-compile --requirement requirements-dev.txt
	touch $@

# Changes only when DEFINES does.
$(BUILD).defines: FORCE
	@mkdir -p $(@D); echo '$(DEFINES)' | cmp -s - $@ || { echo '$(DEFINES)' > $@; rm -rf $(BUILD); }

$(VENV)/.built: $(VENV)/.requirements $(BUILD).defines pyproject.toml $(NATIVE_SOURCES)
	"$(BIN)/python" cmake/backend.py | xargs --no-run-if-empty "$(BIN)/pip" install --quiet
	@echo "Compiling. The GPU kernels take a few minutes the first time."
	"$(BIN)/pip" install $(PIP_BUILD) --editable .
	"$(BIN)/warpsmith" info
	touch $@

# Needs uv.
lock:
	uv pip compile --universal --python-version 3.11 --group dev pyproject.toml --no-header --no-annotate \
		--output-file requirements-dev.txt

clean:
	rm -rf build
