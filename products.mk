# What is built from the C sources, and how. The Makefile includes this. So that pip needs no make,
# scripts/wheel_hook.py reads it too, which knows only `NAME := words` and `$(NAME)`.

CFLAGS_DEFAULT := -O3 -g
# No fused multiply-add, so that a native env gives the same numbers on every machine.
LANGUAGE := -std=c11 -D_GNU_SOURCE -I. -Iinclude -ffp-contract=off
CODE := -fPIC -fno-semantic-interposition
THREADS := -pthread
BRIDGE_CODE := -fvisibility=hidden
# Parts of libc, which were separate libraries before glibc 2.34.
LIBC := -Wl,--as-needed -ldl -lrt -lm

SONAME := libvecenv.so.0
BRIDGE := libvecenv-bridge.so
PROGRAMS := vecenv-worker vecenv-server vecenv-gateway
# In the order of linking.
PRODUCTS := $(SONAME) $(PROGRAMS) $(BRIDGE)
PACKAGE_HEADERS := include/vecenv/plugin.h include/vecenv/value.h

# Each is linked from all the C files under its folders.
libvecenv.so.0.folders := ipc runtime/os runtime/protocol runtime/supervisor runtime/worker \
	runtime/cuda runtime/monitor runtime/learner
libvecenv.so.0.flags := -shared -Wl,-soname,$(SONAME),--version-script=runtime/libvecenv.map

vecenv-worker.folders := runtime/native envs $(libvecenv.so.0.folders)
vecenv-worker.flags := -Wl,--dynamic-list=runtime/native/worker.exports

vecenv-server.folders := net/server net/wire $(libvecenv.so.0.folders)
vecenv-gateway.folders := net/gateway net/wire $(libvecenv.so.0.folders)

libvecenv-bridge.so.folders := python/bridge
# An RPATH, not a RUNPATH: the package must find its own library before one in LD_LIBRARY_PATH.
libvecenv-bridge.so.flags := -shared -Wl,--disable-new-dtags,-rpath,'$$ORIGIN' $(BUILD)/$(SONAME)
