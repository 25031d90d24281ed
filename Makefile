PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
ARGS ?=
VLLM ?= 0.35.0
TORCH ?= conda-forge

BIN := $(CURDIR)/.venv/bin
INSTALL := $(BIN)/uv pip install --python $(BIN)/python --constraint constraints.txt
CXX_FILES := $(shell find csrc benchmarks tests -name '*.h' -o -name '*.cpp')
QUANTIZERS := $(patsubst tests/support/formats/tools/%.txt,build/tools/%/installed,\
	$(wildcard tests/support/formats/tools/*.txt))
# Of this CPU, best first.
INSTRUCTION_SETS = $(shell $(BIN)/python -c \
	'from vllm_piton.devices.cpu import _native; print(*_native.instruction_sets())')
SETS ?= $(firstword $(INSTRUCTION_SETS))
# Serving installs the extras whose backend, transport or connector ARGS names.
named = $(strip $(foreach word,$1,$(findstring $(word),$(ARGS))))
EXTRAS ?= $(if $(call named,ray),ray) $(if $(call named,mooncake Mooncake AscendStore),mooncake) \
	$(if $(call named,datasystem DLLMDs),datasystem)

# A file's tests share engines, so each file stays in one process. The emulation's tests run alone,
# since some count the traffic of DP ranks that must get their requests in the same step.
TWO_WORKERS := --numprocesses 2 --dist loadfile

export PATH := $(BIN):$(PATH)
export UV_SYSTEM_CERTS := 1
# vLLM starts twice as fast from cached bytecode.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run serve serve-split test-unit test test-pairs test-full test-null-cann test-mindspore test-gguf test-arm test-amx \
	test-slim lane soak conformance lint lint-deploy sanitize format dist bench bench-cores bench-kernels setup setup-native quantizers

run: setup-native
	$(BIN)/python examples/chat.py $(MODEL) $(ARGS)

serve: setup-native
	$(BIN)/vllm serve $(MODEL) --host 127.0.0.1 $(ARGS)

serve-split: setup-native
	$(BIN)/python examples/serve_split.py $(MODEL) $(ARGS)

test-unit: setup
	$(BIN)/pytest --unit $(ARGS)

test: lint quantizers
	$(BIN)/pytest $(TWO_WORKERS) $(ARGS)
	$(BIN)/pytest -m ascend $(ARGS)

test-pairs: setup
	$(BIN)/pytest --full -m rotating tests/pairwise $(ARGS)

test-full: lint lint-deploy quantizers
	SLIM_TORCH=$(TORCH) $(BIN)/pytest --full $(ARGS)
	$(BIN)/pytest --full -m ascend $(ARGS)
	$(MAKE) test-null-cann test-mindspore test-gguf ARGS="--full $(ARGS)"
	$(MAKE) sanitize test-arm test-amx test-slim soak lane SETS="$(INSTRUCTION_SETS)" ARGS=

test-null-cann: setup quantizers
	$(BIN)/pytest -m null_cann $(ARGS)

test-mindspore: setup .venv/mindspore-installed
	$(BIN)/pytest -m mindspore $(ARGS)

test-gguf: setup
	benchmarks/install_llama_cpp.sh build/peers llama.cpp llama-quantize
	$(BIN)/pytest -m llama_cpp $(ARGS)

test-arm: setup
	tests/lanes/arm.sh build/arm $(ARGS)

test-amx: setup
	tests/lanes/amx.sh build/amx $(ARGS)

test-slim: | .venv/bin/uv
	tests/lanes/slim.sh $(TORCH) build/slim $(ARGS)

lane: LANE = build/lanes/$(notdir $(abspath $(VLLM)))
lane: setup quantizers
	tests/lanes/vllm.sh $(VLLM) $(LANE)
	$(LANE)/env/bin/pytest $(ARGS)

soak: setup
	$(BIN)/python -m tests.soak $(ARGS)

conformance: setup
	$(BIN)/python -m tests.conformance $(ARGS)

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

lint-deploy: | .venv/bin/uv
	tests/lanes/lint_deploy.sh build/deploy-linters

format: setup
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(CXX_FILES)

sanitize: setup
	$(BIN)/cmake -S . -B build/sanitize -G Ninja -DPITON_SANITIZE=ON --log-level=WARNING \
		-DPITON_INSTRUCTION_SETS="$(SETS)" \
		-DPython_EXECUTABLE=$(BIN)/python -Dnanobind_DIR=$$($(BIN)/python -m nanobind --cmake_dir)
	$(BIN)/cmake --build build/sanitize --parallel $$(nproc)
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 $(BIN)/python -m tests.lanes.kernels build/sanitize

dist: setup
	$(INSTALL) --group dist
	$(BIN)/uv build --quiet --no-build-isolation --clear --out-dir build/dist
	rm -rf dist
	$(BIN)/auditwheel repair --wheel-dir dist build/dist/*.whl
	cp build/dist/*.tar.gz dist

# The scaling curve comes first, since it needs no baseline and so runs on any host.
bench: setup build/tools/compressor/installed
	$(if $(ARGS),,$(BIN)/python -m benchmarks.cores)
	$(MAKE) .venv/mindspore-installed
	$(INSTALL) --group bench
	benchmarks/install_peers.sh build/peers
	$(BIN)/python -m benchmarks.compare $(ARGS)

bench-cores: setup-native
	$(BIN)/python -m benchmarks.cores $(ARGS)

bench-kernels: setup
	$(BIN)/python -m benchmarks.kernels $(ARGS)

# The tests need every instruction set. Serving needs only this CPU's best, which builds faster.
setup: .venv/piton-installed
setup-native: .venv/piton-native-installed $(EXTRAS:%=.venv/extra-%-installed)

.venv/bin/uv:
	@$(PYTHON) -c 'import sys; (3, 11) <= sys.version_info < (3, 13) or sys.exit("The tools of the tests need Python 3.11 or 3.12: name one with PYTHON=...")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt uv

.venv/serving-installed: pyproject.toml constraints.txt gpu-packages.txt | .venv/bin/uv
	@echo "Installing vLLM into .venv (about 8 GB) ..."
	$(INSTALL) --compile-bytecode --requirement pyproject.toml --group build --group serve \
		--excludes gpu-packages.txt
	@touch $@

.venv/extra-%-installed: .venv/serving-installed
	$(INSTALL) --compile-bytecode --requirement pyproject.toml --extra $* \
		--excludes gpu-packages.txt
	@touch $@

# The tests run beside all that `pip install vllm` brings. `make test-slim` runs some without it.
.venv/dependencies-installed: .venv/serving-installed
	@echo "Installing the tests' tools and the rest of vLLM's packages into .venv (about 3.5 GB) ..."
	$(INSTALL) --compile-bytecode --requirement pyproject.toml --group test
	@touch $@

# pip shows the compiler's progress, which uv hides.
.venv/piton-installed: .venv/dependencies-installed
.venv/piton-native-installed: BUILT_SETS = native
.venv/piton-installed .venv/piton-native-installed: .venv/serving-installed CMakeLists.txt \
		$(filter csrc/%,$(CXX_FILES)) $(shell find src -name __init__.py)
	@command -v $(CXX) >/dev/null || { echo "Piton's kernels need a C++20 compiler: install g++ 12 or newer."; exit 1; }
	@echo "Building Piton's kernels ..."
	@rm -f .venv/piton-installed
	PITON_INSTRUCTION_SETS=$(BUILT_SETS) $(BIN)/python -m pip install --verbose --no-index --no-deps \
		--no-build-isolation --root-user-action ignore --editable .
	@touch $@ .venv/piton-native-installed

.venv/mindspore-installed: .venv/dependencies-installed
	@echo "Installing MindSpore into .venv (about 3 GB) ..."
	$(INSTALL) --compile-bytecode --requirement pyproject.toml --extra mindspore
	@touch $@

quantizers: $(QUANTIZERS)

# Each quantizer needs its own transformers, so its packages go in front of .venv and share its torch.
build/tools/%/installed: tests/support/formats/tools/%.txt | .venv/dependencies-installed
	rm -rf $(@D)
	$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps --compile-bytecode \
		--target $(@D) --requirement $<
	@rm -rf $(@D)/tests # One wheel ships this folder, which would hide ours.
	@cp $< $@
