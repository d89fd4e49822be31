# The benchmarks. BENCH holds arguments for bench/run.py, as in `make bench BENCH='--only Pong'`.

.PHONY: bench bench-peers bench-recovery bench-evaluation bench-saving bench-chart peer-venvs

PEERS ?= $(VENV)/bench-peers
RUN_BENCH = BARE_CARTPOLES=$(abspath $(BUILD)/bare-cartpoles.so) $(VENV_PYTHON) bench/run.py

bench: venv $(BUILD)/bare-cartpoles.so ## compare with Gymnasium; write JSON and the README's chart
	$(RUN_BENCH) $(BENCH)
	$(if $(BENCH),,$(VENV_PYTHON) bench/evaluating.py)
	$(if $(BENCH),,$(VENV_PYTHON) bench/saving.py)

bench-peers: venv $(BUILD)/bare-cartpoles.so peer-venvs ## the same, with EnvPool, SB3, TorchRL and PufferLib
	$(RUN_BENCH) --peers $(PEERS) $(BENCH)

bench-recovery: venv ## measure what replay costs, and how long a kill holds up a run
	$(VENV_PYTHON) bench/recovery.py

bench-evaluation: venv ## compare vecenv.evaluate with the usual loop, as `make bench` also does
	$(VENV_PYTHON) bench/evaluating.py

bench-saving: venv ## measure state_dict and load_state_dict, as `make bench` also does
	$(VENV_PYTHON) bench/saving.py

bench-chart: venv ## draw the README's chart again from build/bench.json
	$(VENV_PYTHON) bench/chart.py build/bench.json docs/speed.svg

$(BUILD)/bare-cartpoles.so: $(call objects,bench/bare_cartpoles.c $(call sources,envs) \
		ipc/value.c ipc/buffer.c)
	$(LINK) -shared $^ -lm -o $@

# A peer that does not install is reported in the table, and is tried again the next time.
peer-venvs:
	-@$(MAKE) --no-print-directory -k $(patsubst %,$(PEERS)/%/installed,envpool torch pufferlib)

define make-peer-venv
@mkdir -p $(@D) && rm -f $@
$(PYTHON) -m venv $(@D)
$(@D)/bin/pip install --requirement $< >$(@D)/install.log 2>&1
endef

$(PEERS)/%/installed: bench/peers/%.txt bench/peers/envs.txt
	$(make-peer-venv)
	@touch $@

# PufferLib 3 is built where torch is, since its setup.py imports it. That build downloads files.
# Where it fails, we take the last release with wheels, which has no C CartPole.
$(PEERS)/pufferlib/installed: bench/peers/pufferlib.txt bench/peers/envs.txt \
		| $(PEERS)/torch/installed
	$(make-peer-venv)
	@rm -rf $(@D)/wheel
	{ NO_TRAIN=1 $(PEERS)/torch/bin/pip wheel --no-deps --no-build-isolation \
		--wheel-dir $(@D)/wheel pufferlib==3.0.0 || \
	$(@D)/bin/pip download --no-deps --only-binary :all: --dest $(@D)/wheel pufferlib==2.0.2; \
	} >>$(@D)/install.log 2>&1
	$(@D)/bin/pip install --quiet --no-deps --force-reinstall $(@D)/wheel/*.whl
	@touch $@
