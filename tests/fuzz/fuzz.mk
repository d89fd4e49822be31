.PHONY: test-fuzz

FUZZ ?= -seed=1 -runs=300000
FUZZED_SOURCES := tests/fuzz/decoder.c $(addprefix net/,keys.c vetting.c wire.c) \
	$(addprefix runtime/,past.c space.c text.c) $(addprefix ipc/,buffer.c container.c segment.c value.c)

build/fuzz/decoder: $(FUZZED_SOURCES) $(wildcard net/*.h runtime/*.h ipc/*.h) | zeromq
	@scripts/system-packages clang libclang-rt-dev
	@mkdir -p $(@D)
	clang $(LANGUAGE) -O1 -g -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all \
		$(FUZZED_SOURCES) $(NET_LIBRARIES) -o $@

test-fuzz: venv build/fuzz/decoder ## fuzz the wire's decoder; FUZZ holds libFuzzer's flags
	@rm -rf build/fuzz/corpus && mkdir build/fuzz/corpus
	$(VENV_PYTHON) tests/fuzz/seeds.py build/fuzz/corpus
	setarch -R build/fuzz/decoder -verbosity=0 -print_final_stats=1 -artifact_prefix=build/fuzz/ \
		$(FUZZ) build/fuzz/corpus
