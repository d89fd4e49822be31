# The benchmarks. BENCH holds arguments for bench/run.py, as in `make bench BENCH='--only table'`.

.PHONY: bench bench-peers bench-recovery bench-evaluation bench-saving bench-scaling
.PHONY: bench-growth bench-chart light-peers

PEERS ?= $(VENV)/bench-peers
RUN_BENCH = BARE_CARTPOLES=$(abspath $(BUILD)/bare-cartpoles.so) $(VENV_PYTHON) bench/run.py \
	--peers $(PEERS)

bench: venv $(BUILD)/bare-cartpoles.so light-peers ## compare with the peers; write JSON and the README's chart
	$(if $(BENCH),,$(VENV_PYTHON) bench/evaluating.py)
	$(if $(BENCH),,$(VENV_PYTHON) bench/saving.py)
	$(RUN_BENCH) $(BENCH)

bench-peers: venv $(BUILD)/bare-cartpoles.so light-peers ## the same, with SB3, Tianshou and TorchRL too
	-@$(MAKE) --no-print-directory -s $(PEERS)/torch/installed
	$(RUN_BENCH) --with-torch $(BENCH)

bench-recovery: venv ## measure what replay costs, and how long a kill holds up a run
	$(VENV_PYTHON) bench/recovery.py

bench-evaluation: venv ## compare vecenv.evaluate with the usual loop, as `make bench` also does
	$(VENV_PYTHON) bench/evaluating.py

bench-saving: venv ## measure state_dict and load_state_dict, as `make bench` also does
	$(VENV_PYTHON) bench/saving.py

bench-scaling: venv ## measure what is serial in the learner, and predict the speed on more cores
	$(VENV_PYTHON) bench/scaling.py $(BENCH)

bench-growth: venv ## measure processor time and memory at a usual size and at ten times it
	$(VENV_PYTHON) bench/growth.py $(BENCH)

bench-chart: venv ## draw the README's chart again from build/bench.json
	$(VENV_PYTHON) bench/chart.py build/bench.json docs/speed.svg

$(BUILD)/bare-cartpoles.so: $(call objects,bench/bare_cartpoles.c $(call sources,envs) \
		ipc/value.c ipc/buffer.c)
	$(LINK) -shared $^ -lm -o $@

# A peer that does not install is reported in the table, and is tried again the next time.
light-peers:
	-@$(MAKE) --no-print-directory -s -k $(PEERS)/envpool/installed $(PEERS)/pufferlib/installed

define make-peer-venv
@echo Installing $(@D) && mkdir -p $(@D) && rm -f $@
$(PYTHON) -m venv $(@D)
$(@D)/bin/pip install --requirement $< >$(@D)/install.log 2>&1
endef

$(PEERS)/%/installed: bench/peers/%.txt bench/peers/envs.txt
	$(make-peer-venv)
	@touch $@

# PufferLib's setup.py imports torch and downloads files, none of which its CartPole needs. So pip
# only unpacks the sdist, failing at that import, and we compile CartPole with setup.py's flags.
$(PEERS)/pufferlib/installed: bench/peers/pufferlib.txt bench/peers/envs.txt
	$(make-peer-venv)
	@rm -rf $(@D)/unpacked $(@D)/source && mkdir $(@D)/unpacked
	TMPDIR=$(abspath $(@D))/unpacked $(@D)/bin/pip download --no-deps --no-build-isolation \
		--no-clean --dest $(@D)/unpacked pufferlib==3.0.0 >>$(@D)/install.log 2>&1 || true
	mv $(@D)/unpacked/pip-download-*/pufferlib* $(@D)/source
	echo $(abspath $(@D))/source >"$$(echo $(@D)/lib/*/site-packages)/pufferlib.pth"
	-cd $(@D)/source && $(CC) -shared -fPIC -O2 -flto -DNDEBUG -fwrapv -DPLATFORM_DESKTOP \
		-DNPY_NO_DEPRECATED_API=NPY_1_7_API_VERSION \
		-I$(PYTHON_INCLUDE) -I"$$(echo ../lib/*/site-packages/numpy/core/include)" \
		-Iraylib-5.5_linux_amd64/include pufferlib/ocean/cartpole/binding.c \
		raylib-5.5_linux_amd64/lib/libraylib.a -lm -o pufferlib/ocean/cartpole/binding.so \
		>>../install.log 2>&1
	@touch $@

.PHONY: bench-agents

$(PEERS)/supersuit:
	$(VENV_PYTHON) -m pip install --quiet --no-deps --target $@ supersuit==3.11.0 tinyscaler

bench-agents: venv | $(PEERS)/supersuit ## compare ParallelVectorEnv with bare loops and SuperSuit
	PYTHONPATH=$(abspath $(PEERS))/supersuit $(VENV_PYTHON) bench/agents.py $(BENCH)
