# Supervision under other kernels: real OOM kills in a QEMU guest, where ONLY=text picks scenarios
# by a pattern in their names, and gVisor.

.PHONY: test-oom test-gvisor

GUEST := build/guest

$(BUILD)/oom-learner: $(BUILD)/tests/oom/learner.o $(BUILD)/$(SONAME) | $(BUILD)/vecenv-worker
	$(LINK) -Wl,--disable-new-dtags,-rpath,'$$ORIGIN' $^ -o $@

$(GUEST)/unpacked:
	rm -rf $(GUEST)/packages
	scripts/system-packages --unpack $(GUEST)/packages linux-image-amd64 busybox-static
	touch $@

test-oom: $(VENV)/runs $(GUEST)/unpacked ## run the tests of real OOM kills, in a QEMU guest
	@scripts/system-packages qemu-system-x86
	@$(MAKE) --no-print-directory -s -j$(JOBS) package $(BUILD)/oom-learner
	$(VENV_PYTHON) tests/oom/boot.py $(GUEST) $(BUILD)/oom-learner '$(ONLY)'

GVISOR := build/gvisor

$(GVISOR)/unpacked:
	scripts/system-packages --unpack $(GVISOR) runsc
	touch $@

# The sandbox has no network, and what it writes stays in it. It needs a pipe to print to.
test-gvisor: venv $(GVISOR)/unpacked ## check what supervision concludes inside gVisor; needs root
	bash -o pipefail -c '$(GVISOR)/usr/bin/runsc --root $(GVISOR)/state --network=none \
		--ignore-cgroups do $(VENV_PYTHON) -m pytest tests/oom/test_gvisor.py </dev/null 2>&1 | cat'
