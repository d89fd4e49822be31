# Real OOM kills, in a QEMU guest. ONLY=text picks scenarios by a pattern in their names.

.PHONY: test-oom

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
