# The C tests for arm64, in a QEMU guest. qemu-user would not do: it has no ptrace for the guard.

.PHONY: test-arm64

ARM64 := build/arm64
ARM64_ROOT := $(ARM64)/debian/root
# The rest take too long under emulation.
ARM64_TESTS := @(rings|faults|first_ready|lifetime|replay|replay_or_raise|outside|standbys|trust|saving)/*

$(ARM64)/debian/unpacked: tests/arm64/unpack
	$< $(@D)
	@touch $@

test-arm64: $(ARM64)/debian/unpacked ## run the ring, kill and recovery tests on emulated arm64
	@scripts/system-packages gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-system-arm cpio
	@$(MAKE) --no-print-directory -s -j$(JOBS) BUILD=$(ARM64)/bin CC=aarch64-linux-gnu-gcc \
		CPPFLAGS='-isystem $(ARM64_ROOT)/usr/include' \
		LDFLAGS='-L$(ARM64_ROOT)/usr/lib/aarch64-linux-gnu -Wl,--allow-shlib-undefined' \
		c $(ARM64)/bin/c-tests
	tests/arm64/boot $(ARM64) $(TEST_SLICE) '$(or $(C_TESTS),$(ARM64_TESTS))'
