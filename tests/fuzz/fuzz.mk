.PHONY: test-fuzz

FUZZ ?= -seed=1 -runs=300000
FUZZED_SOURCES := tests/fuzz/decoder.c tests/fuzz/notes.c net/wire/keys.c net/wire/wire.c \
	net/wire/libzmq.c net/server/validation.c runtime/os/text.c \
	$(addprefix runtime/learner/,recovery/journal.c recovery/sticky_calls.c transport/reply.c) \
	$(addprefix runtime/protocol/,config.c describe.c options.c replay_log.c space.c) \
	$(addprefix ipc/,buffer.c container.c segment.c value.c)

# The rest of the pool is left out of the link. A call into it would crash, and so be seen.
build/fuzz/decoder: $(FUZZED_SOURCES) $(shell find net runtime ipc -name '*.h') | zeromq
	@scripts/system-packages clang libclang-rt-dev
	@mkdir -p $(@D)
	clang $(LANGUAGE) -O1 -g -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all \
		-no-pie -Wl,--unresolved-symbols=ignore-in-object-files $(FUZZED_SOURCES) -o $@

test-fuzz: venv build/fuzz/decoder ## fuzz the wire's decoder; FUZZ holds libFuzzer's flags
	@rm -rf build/fuzz/corpus && mkdir build/fuzz/corpus
	$(VENV_PYTHON) tests/fuzz/seeds.py build/fuzz/corpus
	setarch -R build/fuzz/decoder -verbosity=0 -print_final_stats=1 -artifact_prefix=build/fuzz/ \
		$(FUZZ) build/fuzz/corpus
