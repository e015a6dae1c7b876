# Each target sets up .venv, which uses the active Python's torch if it has one.
# ARGS goes to the target's program: make demo ARGS="--text book.txt"
PYTHON ?= python3
NEEDS = $(PYTHON) tools/environment.py
RUN = .venv/bin/python -m
PYTEST = $(RUN) pytest -n auto --maxprocesses 8
QUICK = not (slow or large or packaging)
KERNEL = .
export LOCAL_KERNELS = org/fused-optim=$(abspath $(KERNEL))
RELEASE_CPU = .cache/release/build/torch-stable-abi210-cpu-x86_64-linux

.PHONY: build demo test test-built test-large lint format bench bench-memory convergence sanitize sanitize-cuda \
	dist release-cpu test-aarch64 compare matrix complete publish clean

build:
	@$(NEEDS)
	@$(RUN) tools.build $(if $(PTX),--ptx $(PTX))

demo: build
	@$(NEEDS) examples references-no-deps
	$(RUN) examples.demo $(ARGS)

test: build
	@$(NEEDS) test callers release references-no-deps
	$(PYTEST) -m "not large" $(ARGS)

# For variants that were built in another way: KERNEL names one, or a folder that has build/.
test-built:
	@$(NEEDS) test callers release references-no-deps
	$(PYTEST) -m "not (large or packaging)" $(ARGS)

test-large: build
	@$(NEEDS) test release references-no-deps
	$(RUN) pytest -m large $(ARGS)

NATIVE = $(shell find csrc torch-ext -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')

lint:
	@$(NEEDS) lint examples release
	$(RUN) ruff check
	$(RUN) ruff format --check
	$(RUN) mypy
	@.venv/bin/clang-format --dry-run --Werror $(NATIVE)

format:
	@$(NEEDS) lint
	$(RUN) ruff format
	@.venv/bin/clang-format -i $(NATIVE)

bench: build
	@$(NEEDS) examples callers references-no-deps peers-no-deps
	$(RUN) benchmarks $(ARGS)

bench-memory: build
	@$(NEEDS) examples callers peers-no-deps
	$(RUN) benchmarks.memory $(ARGS)

convergence: build
	@$(NEEDS) examples
	$(RUN) benchmarks.convergence $(ARGS)

# Python is not built with ASan, so its runtime is preloaded, and Python's own leaks are ignored.
sanitize:
	@$(NEEDS) test release references-no-deps
	$(RUN) tools.build --sanitize --output .cache/sanitized
	LOCAL_KERNELS=org/fused-optim=$(CURDIR)/.cache/sanitized \
	ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 \
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	$(PYTEST) --capture=sys -m "$(QUICK) and not cuda" $(ARGS)

# memcheck and initcheck must see torch's kernels too, which work in our buffers and views.
OURS = --kernel-name kns=fused_optim
sanitize-cuda: build
	@$(NEEDS) test references-no-deps
	for tool in memcheck "racecheck $(OURS)" "synccheck $(OURS)" initcheck; do \
		PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $$tool --error-exitcode 1 \
		$(RUN) pytest tests/contract/test_every_kernel.py $(ARGS) || exit; \
	done

dist:
	@$(NEEDS) release
	$(RUN) tools.dist $(ARGS)

release-cpu:
	@$(NEEDS) release
	$(RUN) tools.dist --only cpu --output .cache/release

# The recorded hashes are x86_64's, so this also shows that both machines give the same bits.
test-aarch64:
	@$(NEEDS) release
	$(RUN) tools.dist --only aarch64 --output .cache/release
	$(RUN) tools.emulate .cache/release $(ARGS)

compare: build release-cpu
	$(RUN) tools.compare . $(RELEASE_CPU) $(ARGS)

matrix:
	@$(NEEDS) release
	$(RUN) tools.dist
	$(RUN) tools.matrix $(ARGS)

complete:
	@$(NEEDS)
	$(RUN) tools.complete $(ARGS)

publish:
	$(if $(REPO),,$(error name the repository: make publish REPO=your-org/fused-optim))
	@$(NEEDS) release
	$(RUN) tools.publish $(REPO) $(ARGS)

clean:
	rm -rf .cache build/torch* dist out
