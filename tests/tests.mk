# Targets for working on vecenv. Each installs what it needs.

.PHONY: venv demo soak test test-long test-c test-python test-sanitizers lint format criterion zeromq

JOBS := $(shell nproc)
VENV_PYTHON := $(VENV)/bin/python
# The tests start thousands of interpreters, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE
# A hexadecimal number that chooses which cases of the large matrices run.
ifndef TEST_SLICE
export TEST_SLICE := $(shell git rev-parse --short=7 HEAD 2>/dev/null || echo 0)
endif

$(VENV)/runs: pyproject.toml
	@scripts/system-packages --for $(PYTHON) gcc python3-dev python3-venv
	$(PYTHON) -m venv $(VENV)
	$(VENV_PYTHON) -m pip install --quiet --editable .
	touch $@

$(VENV)/develops: $(VENV)/runs
	$(VENV_PYTHON) -m pip install --quiet --editable '.[dev]'
	touch $@

# Their vector envs do without torch; see tests/python/support/peers.py.
$(VENV)/peers: tests/python/support/peers.txt | $(VENV)/develops
	rm -rf $@
	$(VENV_PYTHON) -m pip install --quiet --no-deps --target $@ --requirement $<

# The C tests load the system's libzmq, and check our declarations against its headers.
zeromq:
	@scripts/system-packages gcc libzmq3-dev libsodium-dev

venv: $(VENV)/develops $(VENV)/peers ## make the virtual environment for development
	@$(MAKE) --no-print-directory -s -j$(JOBS) package

demo: $(VENV)/runs ## step real envs, kill a worker, and compare speeds
	@$(MAKE) --no-print-directory -s -j$(JOBS) package
	$(VENV_PYTHON) examples/demo.py

test: venv ## run the C tests and the Python tests, but for the long ones
	@$(MAKE) --no-print-directory -j1 -k test-c test-python C_TESTS='!(sweeps/*)' MARKS='not long'

test-long: venv ## run the rest: the kill sweeps, the large matrices and the slowest cases
	@$(MAKE) --no-print-directory -j1 -k test-c test-python C_TESTS='sweeps/*' MARKS=long

test-python: venv ## run the Python tests, long ones too; PYTEST holds arguments for pytest
	@scripts/system-packages pkg-config iproute2
	$(VENV_PYTHON) -m pytest -n $(JOBS) --dist worksteal -m '$(MARKS)' $(PYTEST)

soak: venv ## run every case of the tests, and survive 10,000 random faults
	EVERY_CASE=1 $(MAKE) --no-print-directory -j1 -k test-c test-python
	PYTHONPATH=$(CURDIR)/tests/python $(VENV_PYTHON) -m learner.recovery.soak --faults 10000

include tests/arm64/arm64.mk
include tests/fuzz/fuzz.mk
include tests/oom/oom.mk
include tests/packaging/packaging.mk
include tests/integrations/integrations.mk
include tests/zoo/zoo.mk
include tests/gpu/gpu.mk
include bench/bench.mk

# The C tests

SABOTAGE := $(foreach name,malloc calloc realloc free strdup strndup mmap fork memfd_create \
	socketpair posix_fallocate pthread_create posix_spawnp list_shared_ranges,-Wl,--wrap=$(name))
TEST_SOURCES := $(filter-out $(addprefix tests/c/,plugins/% doubles/% programs/%), \
	$(call sources,tests/c envs)) net/server/validation.c $(addprefix net/wire/,keys.c libzmq.c wire.c)
TEST_PLUGINS := $(patsubst tests/c/plugins/%.c,$(BUILD)/%.so,$(call sources,tests/c/plugins))
# The kill sweep ends a worker at each entry to and exit from a function of these.
WATCHED_SOURCES := $(addprefix runtime/worker/,loop.c commands.c worker.c port.c replay.c \
	catch_up.c checkpoints.c standby_policy.c standby_fork.c standby_resources.c guard/guard.c) \
	runtime/native/driver.c ipc/ring.c ipc/stream.c envs/synthetic.c

$(BUILD)/watched/%.o: %.c Makefile products.mk
	@mkdir -p $(@D)
	$(COMPILE) -O1 -finstrument-functions -c $< -o $@

$(BUILD)/sabotaged-worker: $(call objects,$(addprefix watched/,$(WATCHED_SOURCES)) \
		$(filter-out $(WATCHED_SOURCES),$(call sources_of,vecenv-worker)) \
		tests/c/support/saboteur.c) | $(WATCHED_SOURCES)
	$(LINK) $(vecenv-worker.flags) $(SABOTAGE) $^ $(LIBC) -o $@

$(TEST_PLUGINS): $(BUILD)/%.so: $(BUILD)/tests/c/plugins/%.o
	$(LINK) -shared $^ -o $@

$(BUILD)/worldly.so: $(BUILD)/envs/options.o

$(BUILD)/c-tests: $(call objects,$(TEST_SOURCES)) $(LIBRARY_OBJECTS) | $(BUILD)/vecenv-worker \
		$(BUILD)/sabotaged-worker $(TEST_PLUGINS) $(BUILD)/vecenv-server $(BUILD)/vecenv-gateway
	$(LINK) $(SABOTAGE) $^ $(LIBC) -lcriterion -o $@

criterion: zeromq
	@scripts/system-packages gcc libcriterion-dev

test-c: criterion ## run the C tests, long ones too; C_TESTS holds a pattern such as 'rings/*'
	@$(MAKE) --no-print-directory -s -j$(JOBS) $(BUILD)/c-tests
	TEST_SLICE=$(TEST_SLICE) $(BUILD)/c-tests --filter '$(or $(C_TESTS),*)'

$(BUILD)/ring-race: $(call objects,tests/c/programs/ring_race.c tests/c/support/duplex.c \
		$(call sources,ipc))
	$(LINK) $^ $(LIBC) -o $@

# Linked statically, or UBSan ignores log_path; so the worker must export them to its plug-ins.
ADDRESS := -fsanitize=address,undefined -fno-sanitize-recover=all -static-libasan -static-libubsan \
	-rdynamic
REPORT := $(CURDIR)/build/address/report
sanitized = $(MAKE) --no-print-directory -s -j$(JOBS) BUILD=build/$(1) CFLAGS='-O1 -g' \
	SANITIZE='$(2)' build/$(1)/$(3)

# A report from a worker would pass for one more crash, so reports go to files, and any file fails.
# One line is harmless: LSan misses the heartbeat thread of the worker that a standby was forked from.
# setarch turns address randomization off, since older sanitizers cannot start with a new kernel's.
test-sanitizers: criterion ## run the C tests under ASan and UBSan, and the rings under TSan
	@$(call sanitized,thread,-fsanitize=thread -Wno-tsan,ring-race)
	timeout 300 setarch -R build/thread/ring-race
	@$(call sanitized,address,$(ADDRESS),c-tests)
	@rm -f $(REPORT).*
	TEST_SLICE=$(TEST_SLICE) ASAN_OPTIONS=log_path=$(REPORT) UBSAN_OPTIONS=log_path=$(REPORT) \
	LSAN_OPTIONS=suppressions=$(CURDIR)/tests/c/support/leaks.supp:print_suppressions=0 \
	setarch -R build/address/c-tests; status=$$?; \
	! cat $(REPORT).* 2>/dev/null | grep -v 'was not suspended' && exit $$status

C_FILES = $(shell find include ipc runtime net envs python/bridge examples bench tests -name '*.[ch]')

# How far the analyzer follows each function. Its own default, 225000, takes ten times as long.
ANALYZER_NODES ?= 12000

lint: venv criterion ## check the layers, and run clang-format, clang-tidy, ruff, mypy and import-linter
	$(VENV_PYTHON) scripts/check_layers.py
	$(VENV)/bin/clang-format --dry-run --Werror $(C_FILES)
	printf '%s\n' $(filter %.c,$(C_FILES)) | xargs -P $(JOBS) -I FILE \
		$(VENV)/bin/clang-tidy --quiet FILE -- $(LANGUAGE) -isystem $(PYTHON_INCLUDE) \
		-isystem $(NUMPY_INCLUDE) -Xclang -analyzer-config -Xclang max-nodes=$(ANALYZER_NODES)
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-cache

format: venv ## format all code
	$(VENV)/bin/clang-format -i $(C_FILES)
	$(VENV)/bin/ruff format
